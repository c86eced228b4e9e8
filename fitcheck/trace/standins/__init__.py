"""The traced halves of the techniques, each in the file that its entry names. Not every technique needs one.

A stand-in defines a namesake of each function that `workload/` marks with `has_stand_in`, and any of these hooks:

- `installed(machine, model_modules)`, a context manager that lasts for the whole trace;
- `before_load(machine, model, blueprint)`, while the model is not yet on the device;
- `after_load(machine, step)`.
"""
