"""Whole-number arithmetic that sizes are made of."""


def ceil_div(count: int, each: int) -> int:
    return (count + each - 1) // each
