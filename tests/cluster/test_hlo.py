import pytest

from unistream_jax.cluster import hlo
from unistream_jax.cluster.hardware import parse_hardware
from unistream_jax.cluster.plan_compile import Transfer, simulate

PROGRAM = """HloModule step, is_scheduled=true

%product (stack: bf16[3,16,32], i: s32[], x: bf16[4,16]) -> f32[4,32] {
  %stack = bf16[3,16,32]{2,1,0} parameter(0)
  %i = s32[] parameter(1)
  %x = bf16[4,16]{1,0} parameter(2)
  %slice = bf16[1,16,32]{2,1,0} dynamic-slice(%stack, %i, %i, %i), dynamic_slice_sizes={1,16,32}
  %w = bf16[16,32]{1,0} bitcast(%slice)
  ROOT %dot = f32[4,32]{1,0} dot(%x, %w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%body (shard: bf16[2,32]) -> bf16[16,32] {
  %shard = bf16[2,32]{1,0} parameter(0)
  %start = (bf16[2,32]{1,0}, bf16[16,32]{1,0}) all-gather-start(%shard), replica_groups=GROUPS
  %fusion = f32[4,32]{1,0} fusion(%shard), kind=kCustom, calls=%product
  ROOT %done = bf16[16,32]{1,0} all-gather-done(%start)
}

ENTRY %main (a: f32[10]) -> f32[10] {
  %a = f32[10]{0} parameter(0)
  %loop = (s32[]) while(%a), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %sum = f32[10]{0} all-reduce(%a), replica_groups={}, to_apply=%add
}
"""


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,8},{1,9}}", [0, 8]),
        ("[2,8]<=[16]", [*range(8)]),
        ("[8,2]<=[2,8]T(1,0)", [0, 8]),
        ("mesh['a'=2,'b'=8] {'a'}", [0, 8]),
        ("mesh['a'=2,'b'=8] {'b'}", [*range(8)]),
        ("mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", [0, 8]),
    ],
)
def test_a_program_is_read_in_its_order_with_its_loops(groups, first):
    events = hlo.schedule(PROGRAM.replace("GROUPS", groups), 16)
    gather = hlo.Collective("start", "all-gather", [hlo.Buffer((16, 32), 16)], first)
    # It reads one layer of the stack, the index and the input, and writes the result.
    kernel = hlo.Kernel(2 * 4 * 16 * 32, 2 * 16 * 32 + 4 + 2 * 4 * 16 + 4 * 4 * 32)
    assert events[:9] == [gather, kernel, hlo.Wait("start")] * 3
    total, wait = events[9:]
    assert (total.bytes, total.group, wait) == (2 * 40, [*range(16)], hlo.Wait("sum"))


def test_only_the_part_of_a_collective_that_outlasts_the_kernels_is_exposed():
    hardware = parse_hardware("h100x8")
    gather = hlo.Collective("a", "all-gather", [hlo.Buffer((10**9,), 16)], [*range(8)])
    kernel, wait = hlo.Kernel(10**12, 0), hlo.Wait("a")
    link, compute = simulate([gather, wait], hardware)[0], simulate([kernel], hardware)[0]
    assert link == pytest.approx(2e9 * 7 / 8 / 360e9, rel=0.01)
    assert simulate([gather, kernel, wait], hardware) == pytest.approx((link, link - compute))
    assert simulate([gather, wait, kernel], hardware) == pytest.approx((link + compute, link))
    assert simulate([gather, *[kernel] * 9, wait], hardware) == pytest.approx((9 * compute, 0))


def test_groups_that_cross_hosts_share_their_network():
    # Each host sends half of every one of its eight groups' gigabytes, at 80 GB/s.
    assert Transfer(1e9, 2, 9).seconds(parse_hardware("h100x16")) == pytest.approx(4 / 80)
