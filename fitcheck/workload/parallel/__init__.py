"""One file a parallel mode, named by its entry in `spec/techniques/parallel.py`. Each defines a class `Mode`.

The modes are set up as accelerate sets them up for Trainer.
"""
