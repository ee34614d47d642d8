"""What the tests of the recorder share."""

from tests.support import as_json, steps_of


def decode_loop(count):
    return f"""
        graph = gpu.graph_of(5)
        for _ in range({count}):
            with step("decode"):
                gpu.replay(graph)
                gpu.kernel()
        gpu.driver.standin_wait_for_gpu()
        """


def timed_indexes(folder):
    return [row["index"] for row in steps_of(folder) if row["wall_ns"] is not None]


def caveats(folder):
    return " ".join(as_json("report", folder)["caveats"])
