"""Tells other libraries' objects apart, without importing those libraries."""


def is_from(item: object, package: str) -> bool:
    """Whether the class of `item`, or one that it inherits from, is defined in `package`."""
    return any(str(kind.__module__).startswith(f"{package}.") for kind in type(item).__mro__)
