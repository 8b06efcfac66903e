import pytest
import ray


@pytest.fixture(scope="module")
def cluster(ray_home):
    """The address of a Ray cluster that stays on loopback."""
    context = ray.init(
        address="local", num_cpus=4, include_dashboard=False, object_store_memory=100 << 20
    )
    try:
        address = context.address_info["gcs_address"]
        assert ray.util.get_node_ip_address() == address.partition(":")[0] == "127.0.0.1"
        yield address
    finally:
        ray.shutdown()
