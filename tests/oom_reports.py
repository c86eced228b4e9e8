"""Out-of-memory reports from public GitHub issues: their figures, set into torch's wordings.

The causes are model-labelled, from the figures alone.
"""

ADVICE = " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
WORDINGS = {
    "1.1": "RuntimeError: CUDA out of memory. Tried to allocate {0} (GPU 0; {1} total capacity; {2} already allocated; "
    "{3} free; {4} cached)",
    "1.4": "RuntimeError: CUDA out of memory. Tried to allocate {0} (GPU 0; {1} total capacity; {2} already allocated; "
    "{3} free; {4} reserved in total by PyTorch)",
    "2.1": "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate {0}. GPU 0 has a total capacty of {1} "
    "of which {3} is free. {5}Of the allocated memory {2} is allocated by PyTorch, and {4} is reserved by PyTorch but "
    "unallocated." + ADVICE,
    "async": "torch.cuda.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : {2}\nRequested               : {0}\nDevice limit            : {1}\n"
    "Free (according to CUDA): {3}\nPyTorch limit (set by user-supplied memory fraction)\n"
    "                        : 17179869184.00 GiB",
}
WORDINGS["2.2"] = WORDINGS["2.1"].replace("capacty", "capacity").replace("torch.cuda.", "torch.")
WORDINGS["hip"] = WORDINGS["2.2"].replace("CUDA", "HIP")
OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "

# Wording; requested, capacity, allocated, free, and reserved or unallocated as the wording has it; more text; cause.
REPORTS = [
    ("1.1", "12.5M 10.92G 8.57M 9.28G 4.68M", "", "other_process"),
    ("1.1", "8.13G 10.76G 643.57M 8.20G 32.43M", "", "huge_tensor"),
    ("1.1", "32M 7.79G 6.64G 21M 150.86M", "", "too_big"),
    ("1.1", "1024K 11.17G 10.90G 576K 30.96M", "", "too_big"),
    ("1.4", "128M 44.99G 6.15G 37.32G 6.15G", "", "other_process"),
    ("1.4", "2.26G 6G 781.59M 3.03G 1.24G", "", "huge_tensor"),
    ("1.4", "20M 1.96G 1.24G 2.88M 1.25G", "", "too_big"),
    ("1.4", "16M 3.94G 2.98G 14.25M 3.00G", "", "too_big"),
    ("1.4", "128M 11.17G 10.85G 24.81M 10.86G", "", "too_big"),
    ("1.4", "36M 10.76G 996.23M 8.81M 1010M", "", "other_process"),
    ("1.4", "2.87G 14.76G 8.77G 19.75M 13.71G", "", "fragmentation"),
    ("1.4", "1.65G 7.79G 3.53G 1.40G 5.28G", "", "fragmentation"),
    ("1.4", "92M 1.96G 1.46G 16.38M 1.51G", "", "too_big"),
    ("1.4", "512M 15.90G 13.13G 415.88M 14.80G", "", "fragmentation"),
    ("1.4", "1006M 10.91G 9.18G 569.81M 9.49G", "", "too_big"),
    ("1.4", "20M 5.80G 4.36G 6.69M 4.63G", "", "too_big"),
    ("1.4", "74M 11.91G 10.79G 12.94M 11.21G", "", "too_big"),
    ("1.4", "64M 5G 3.73G 0B 3.79G", "", "too_big"),
    ("2.1", "1.70G 6G 2.93G 0B 2.30G", "", "fragmentation"),
    ("2.1", "22M 23.65G 22.90G 11.06M 194.87M", OWN.format("23.60"), "too_big"),
    ("2.2", "22.78G 31.47G 9.08G 12.73G 9.35G", OWN.format("18.73"), "huge_tensor"),
    ("2.2", "32M 4G 2.58G 41.56M 1.90M", OWN.format("3.44"), "other_process"),
    ("2.2", "55.57G 12G 984.52M 9.02G 463.48M", "", "huge_tensor"),
    ("2.2", "10M 6G 3.24G 1.57G 154.45M", "", "other_process"),
    ("2.2", "14M 4G 6.97G 0B 184.73M", "", "too_big"),
    ("hip", "2M 23.41G 1017.01M 21.22G 54.99M", "1.05 GiB allowed; ", "fragmentation"),
    ("hip", "3.31G 128G 57.70G 780.24M 75.82M", "", "other_process"),
    ("hip", "2M 287.98G 68.63G 203.49G 14.93G", "", "other_process"),
    ("hip", "432M 15.92G 8.08G 7.12G 321.96M", "", "other_process"),
    ("async", "512K 15.99G 15.16G 0B", "", "too_big"),
]
_UNITS = {"B": ("bytes", 2**-20), "K": ("KiB", 2**-10), "M": ("MiB", 1), "G": ("GiB", 1024)}


def message(wording, figures, more=""):
    sizes = [f"{float(it[:-1]):.{2 * (it[-1] != 'B')}f} {_UNITS[it[-1]][0]}" for it in figures.split()]
    return WORDINGS[wording].format(*sizes, more)


def in_mib(figures):
    return [float(it[:-1]) * _UNITS[it[-1]][1] for it in figures.split()]
