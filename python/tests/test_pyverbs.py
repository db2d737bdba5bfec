"""Keys on a program's own pyverbs queue pair."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
import pinfold
import pytest
from pinfold import Access, Domain
from support import noise

if not Path("/sys/class/infiniband/rxe0").exists():
    pytest.skip("needs Soft-RoCE: run tools/test guest python", allow_module_level=True)

from pyverbs import addr, cq, device, enums, pd, pyverbs_error, qp, wr  # type: ignore

pytestmark = pytest.mark.guest
GID_INDEX = 1


class Loopback:
    """Two queue pairs that are connected to each other."""

    def __init__(self) -> None:
        self.context = device.Context(name="rxe0")
        self.pd = pd.PD(self.context)
        self.cq = cq.CQ(self.context, 8)
        wanted = qp.QPInitAttr(enums.IBV_QPT_RC, scq=self.cq, rcq=self.cq, cap=qp.QPCap())
        self.qp, self.far = qp.QP(self.pd, wanted), qp.QP(self.pd, wanted)
        route = addr.GlobalRoute(dgid=self.context.query_gid(1, GID_INDEX), sgid_index=GID_INDEX)
        for one, other in (self.qp, self.far), (self.far, self.qp):
            attributes = qp.QPAttr()
            attributes.ah_attr = addr.AHAttr(gr=route, is_global=1, port_num=1)
            attributes.dest_qp_num = other.qp_num
            attributes.path_mtu = enums.IBV_MTU_1024
            attributes.qp_access_flags = enums.IBV_ACCESS_REMOTE_WRITE
            attributes.timeout, attributes.retry_cnt = 20, 7
            one.to_rts(attributes)

    def write(self, source: pinfold.Lease, address: int, rkey: int) -> Any:
        """Gives the status of the completion."""
        piece = wr.SGE(source.address, source.nbytes, source.lkey)
        request = wr.SendWR(opcode=enums.IBV_WR_RDMA_WRITE, num_sge=1, sg=[piece])
        request.set_wr_rdma(rkey, address)
        self.qp.post_send(request)
        while not (completions := self.cq.poll()[1]):
            pass
        return completions[0].status


@pytest.mark.parametrize("watch", ["auto", "none"])
def test_keys_work_on_the_pd_and_a_remote_key_ends_with_its_lease(watch: str) -> None:
    loopback, sent, received = Loopback(), noise(100_000).tobytes(), np.zeros(100_000, np.uint8)
    with Domain(watch=watch) as domain:
        nic = domain.add_pd(loopback.pd)
        with domain.acquire(sent, nic=nic) as source:
            with domain.acquire(received, Access.REMOTE_WRITE, nic=nic) as sink:
                address, rkey = sink.address, sink.rkey
                assert loopback.write(source, address, rkey) == enums.IBV_WC_SUCCESS
            assert received.tobytes() == sent
            received[:] = 0
            assert loopback.write(source, address, rkey) == enums.IBV_WC_REM_ACCESS_ERR
            assert not received.any()
    loopback.context.close()


@pytest.mark.parametrize("watch", ["auto", "none"])
def test_the_pd_cannot_be_freed_beneath_the_domain(watch: str) -> None:
    own = pd.PD(device.Context(name="rxe0"))
    domain = Domain(watch=watch)
    domain.add_pd(own)
    with pytest.raises(pyverbs_error.PyverbsRDMAError):
        own.close()
    del own
    gc.collect()
    lease = domain.acquire(noise(5000))
    domain.close()
    assert lease.lkey
    lease.close()


def test_a_closed_pd_is_refused() -> None:
    own = pd.PD(device.Context(name="rxe0"))
    own.close()
    with Domain() as domain, pytest.raises(pinfold.InvalidInputError, match="closed"):
        domain.add_pd(own)
