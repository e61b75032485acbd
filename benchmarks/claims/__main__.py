"""Prints the table of error rates that docs/figures.md quotes."""

import argparse

import numpy as np

from benchmarks.claims import cause, chance, choice, collapse, gap, interval, settling

SENTENCES = {
    module.__name__.rpartition(".")[2]: module.rates
    for module in (choice, settling, interval, collapse, gap, cause, chance)
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the error rates of the verdict.")
    parser.add_argument("sentences", nargs="*", help=f"some of {', '.join(SENTENCES)}")
    parser.add_argument("--studies", type=int, default=300, help="simulated for each scenario")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.sentences) - SENTENCES.keys():
        parser.error(f"there is no sentence {unknown.pop()}")
    print("| Sentence | What is counted | % of studies, or points |\n| --- | --- | ---: |")
    for name in options.sentences or SENTENCES:
        found = SENTENCES[name](options.studies, np.random.default_rng(options.seed))
        for what, value in found.items():
            print(f"| {name} | {what} | {100 * value:.1f} |", flush=True)


if __name__ == "__main__":
    main()
