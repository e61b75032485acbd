"""How often each sentence of the verdict is wrong: `python -m benchmarks.claims`.

Each module simulates synthetic studies with a generator of its own, in which the truth is known,
and hands them to the code that decides the sentence. None shares the generator of
`benchmarks.coverage`, on which the intervals were developed.
"""
