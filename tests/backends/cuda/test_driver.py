"""What is passed to NVIDIA's driver, and what its errors become. A mock stands in for its library."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import Mock

import pytest

import voxelith as vx
from voxelith.backends.cuda.driver import Binary, Driver

BINARY = Binary("copy", b"image", 128, 70_000)


def describe(status, text):
    text._obj.value = b"no kernel image is available"


@pytest.fixture
def library():
    names = "Init DeviceGet DevicePrimaryCtxRetain ModuleLoadData ModuleGetFunction FuncSetAttribute LaunchKernel"
    return Mock(**{f"cu{name}.return_value": 0 for name in names.split()}, cuGetErrorString=describe)


def test_threads_that_launch_at_once_pass_their_own_arguments(library):
    both, seen = Barrier(2), {}

    def read(function, *given):
        *sizes, stream, addresses, _ = given
        both.wait(10)
        seen[stream] = sizes, [ctypes.c_int64.from_address(address).value for address in addresses[:5]]
        return 0

    library.cuLaunchKernel = read
    launch = Driver(library, 0).load(BINARY)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: launch(n, n, [n, -n, n << 40]), (7, 9)))
    assert seen == {n: ([n, 1, 1, 128, 1, 1, 70_000], [n, -n, n << 40, 0, 0]) for n in (7, 9)}


@pytest.mark.parametrize(("call", "task"), [("cuModuleLoadData", "load"), ("cuLaunchKernel", "launch")])
def test_an_error_names_the_kernel_and_the_cause(library, call, task):
    getattr(library, call).return_value = 209
    with pytest.raises(vx.DeviceError, match=f"{task} the kernel copy: no kernel image is available .error 209"):
        Driver(library, 0).load(BINARY)(1, 0, [])
