"""An H100 to compile for, on a machine that has JAX's CUDA plugin and ptxas but no GPU."""

import functools
import importlib.util
import os

import jax
import pytest
from jax.experimental import topologies

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000
}
"""


@functools.cache
def absent_h100():
    if not (importlib.util.find_spec("jax_cuda13_plugin") or os.environ.get("CI")):
        pytest.skip("needs jax-cuda13-plugin")
    jax.devices()  # Registers the plugin.
    found = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    return found.devices[0]
