from histodg.stages.experiment import fit

if __name__ == "__main__":
    fit()
