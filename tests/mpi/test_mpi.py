"""What only the ``mpi`` back end has. The ``run`` fixture puts it through every other suite."""

import sys

import pytest

from refimpl.launch import backends
from tests.launch.jobs import needs_mpich, run_to_end

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("machines", "mapping"),
    [
        ("aaaa", "(vector,(0,1,4))"),
        ("aabbcc", "(vector,(0,3,2))"),
        ("aaab", "(vector,(0,1,3),(1,1,1))"),
        ("abab", "(vector,(0,2,1),(0,2,1))"),
    ],
)
def test_mpich_is_told_which_ranks_share_a_machine(machines, mapping):
    from refimpl.mpi.pmi import process_mapping

    assert process_mapping(machines) == mapping


def test_a_missing_mpi_library_comes_with_the_cure(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/no/such/libmpi.so")
    monkeypatch.setattr(backends, "mpi_vendor", backends.mpi_vendor.__wrapped__)
    assert "mpi extra" in backends.why_unavailable("mpi")


SHARES_MPI = """
from mpi4py import MPI
import refimpl
with refimpl.init("mpi") as group:
    group.barrier()
print(MPI.COMM_WORLD.allreduce(group.rank + 1))
"""


def test_a_program_can_use_its_own_mpi_before_and_after():
    needs_mpich()
    gforker = f"{sys.prefix}/bin/mpiexec.gforker"  # Unlike the default launcher, it opens no port.
    status, out, err = run_to_end(
        gforker, "-n", 2, sys.executable, "-c", SHARES_MPI, UCX_TLS="self,sm"
    )
    assert (status, out.split()) == (0, ["3", "3"]), err
