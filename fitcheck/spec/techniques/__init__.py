"""What each technique implies, refuses, assumes, doubts and saves, with no torch.

The Job, the caveats, the band, the advice and `measure`'s preflight all read these entries. A technique's live half is
the file that `module` names in `workload/`, and its traced half the file of the same name in `trace/standins/`.
"""
