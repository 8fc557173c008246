from harness.results import Entry, Result


def result_of(*times, suite="ops", case="nms", device="A CPU", device_type="cpu"):
    """Each of `times` is a library, a variant and its milliseconds."""
    entries = [Entry(library, variant, {"median_ms": ms}) for library, variant, ms in times]
    return Result(suite, case, "A", device, device_type, "float32", {"torch": "2"}, "abc", None, entries=entries)
