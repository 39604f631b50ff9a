"""What a container, a batch system and other hosts ask of us. Nothing here opens a socket."""

import jax
import pytest

import simplenn_jax as snn
from simplenn_jax.base import cgroups, configuring, machine, sizes
from tests.cases import TINY, stripes

V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 600\ninactive_file 100"}
V1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "700",
    "memory.stat": "inactive_file 0\ntotal_inactive_file 100",
}
V1_CPU = {"cpu.cfs_quota_us": "350000\n", "cpu.cfs_period_us": "100000\n"}
UNLIMITED = V2 | {"memory.max": "max", "cpu.max": "max 100000"}


@pytest.mark.parametrize(
    ("listing", "groups"),
    [
        ("0::/", {"": V2 | {"cpu.max": "350000 100000"}}),
        (
            "0::/slurm/job:1/task",
            {"slurm/job:1": V2 | {"cpu.max": "350000 100000"}, "slurm/job:1/task": UNLIMITED},
        ),
        ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a", {"memory": V1, "cpu": V1_CPU}),
        (
            "4:memory:/job/task\n3:cpu,cpuacct:/job\n2:pids:/other\n0::/",
            {
                "memory/job": V1,
                "memory/other": V1,
                "cpu/job": V1_CPU,
                "cpu": V1_CPU | {"cpu.cfs_quota_us": "-1"},
            },
        ),
    ],
    ids=["a container", "Slurm", "a container, version 1", "Slurm, version 1"],
)
def test_limits_are_found_in_the_own_group_and_its_parents(tmp_path, listing, groups):
    assert (cgroups.memory_left(tmp_path), cgroups.core_quotas(tmp_path)) == ([], [])
    files = {
        f"sys/fs/cgroup/{group}/{name}": text for group in groups for name, text in groups[group].items()
    }
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.memory_left(tmp_path), cgroups.core_quotas(tmp_path)) == ([400], [3])


def test_the_least_limit_binds(monkeypatch):
    monkeypatch.setattr(sizes, "memory_left", lambda: [900, 400])
    monkeypatch.setattr(machine, "core_quotas", lambda: [64, 1])
    assert (sizes.host_free(), machine.usable_cores()) == (400, 1)


def test_the_coordinator_listens_where_other_hosts_can_reach_it(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    addresses = ["127.0.0.1:7", "[::1]:7", "localhost:7"]
    for coordinator in [*addresses, "node0:7"]:
        configuring._join(coordinator, 2, 0)
    assert [call["coordinator_bind_address"] for call in calls] == [*addresses, None]
    with pytest.raises(snn.InputError, match="HOST:PORT"):
        configuring._join("node0", 2, 0)


def test_float64_is_refused_on_a_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(snn.InputError, match="a TPU has no float64"):
        snn.train(snn.Dataset(*stripes(9)), TINY, float64=True)
