from tests.cluster.launching import bench

__all__ = ["bench"]
