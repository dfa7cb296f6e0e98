"""PyDMD's BOP-DMD on the records in a .npy file, given their true order. Runs in its own environment."""

import json
import sys
import warnings
from time import process_time

import numpy as np
from pydmd import BOPDMD

path, order, trials = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
warnings.simplefilter("ignore")
np.random.seed(0)
for record in np.load(path):
    started = process_time()
    dmd = BOPDMD(
        order, num_trials=trials, trial_size=0.8, eig_constraints={"conjugate_pairs"}, eig_sort="imag"
    )
    dmd.fit(record.T, np.arange(len(record)) / 50)
    seconds, poles = process_time() - started, dmd.eigs[dmd.eigs.imag > 0].astype(complex)
    print(json.dumps([seconds, list(poles.imag / (2 * np.pi)), list(-poles.real / abs(poles))]))
