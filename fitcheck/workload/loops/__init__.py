"""One file a loop, named by its entry in `spec/techniques/loops.py`. Each defines a class `Loop`.

A loop keeps alive exactly what the loop that it stands for does.
"""
