"""The fused head's options for each schedule, with chunks small enough that a test has several."""

SCHEDULES = {
    "keep": {"schedule": "keep"},
    "chunk": {"schedule": "chunk", "chunk_size": 5},
    "recompute": {"schedule": "recompute", "chunk_size": 5},
}
