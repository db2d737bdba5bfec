//! A verbs program that keeps its own protection domain and queue pair, and takes its keys from
//! pinfold in place of `ibv_reg_mr`. The queue pair is connected to itself, so one process is enough.
//!
//! `cargo run --example own_queue_pair DEVICE GID_INDEX`, such as `rxe0 1`

use std::error::Error;
use std::ffi::CStr;
use std::ptr::null_mut;

use memmap2::MmapMut;
use pinfold::{Config, Domain, Lease, NicOptions};

use self::verbs::*;

// bindgen's output for <infiniband/verbs.h>. Any bindings that expose `ibv_pd` will do.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../src/sys/verbs/bindings.rs"]
mod verbs;
#[link(name = "ibverbs")]
unsafe extern "C" {}

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LEN: usize = 64 << 10;
const PORT: u8 = 1;

fn main() -> Result<()> {
    let [_, device, gid_index] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: own_queue_pair DEVICE GID_INDEX".into());
    };
    let queue = Loopback::connect(device, gid_index.parse()?)?;

    let domain = Domain::open(&Config::default())?;
    // SAFETY: `queue` keeps the PD, and is dropped after the domain and its leases.
    let nic = unsafe { domain.add_pd(queue.pd.cast(), &NicOptions::default()) }?;

    let (mut from, mut to) = (MmapMut::map_anon(LEN)?, MmapMut::map_anon(LEN)?);
    for round in 1..=10 {
        if round == 6 {
            // New pages, most likely at the old address. The old key would go on sending round 5.
            drop(from);
            from = MmapMut::map_anon(LEN)?;
        }
        from.fill(round);

        // A lease is held from before the work is posted until it has completed.
        let source = domain.acquire_slice(nic, &from)?;
        let target = domain.acquire_slice_mut(nic, &mut to)?;
        queue.send_and_receive(&from, &source, &mut to, &target);
        drop((source, target));
        assert!(from[..] == to[..], "other bytes arrived");
    }
    let stats = domain.stats();
    println!("{} hits, {} misses", stats.hits, stats.misses);
    Ok(domain.close()?)
}

// The rest is plain verbs.

struct Loopback {
    pd: *mut ibv_pd,
    qp: *mut ibv_qp,
}

fn made<T>(object: *mut T, what: &str) -> Result<*mut T> {
    match object.is_null() {
        true => Err(format!("cannot get {what}: {}", std::io::Error::last_os_error()).into()),
        false => Ok(object),
    }
}

fn open_device(name: &str) -> Result<*mut ibv_context> {
    // SAFETY: the list has `count` devices, each with a name that ends in NUL, until it is freed.
    unsafe {
        let mut count = 0;
        let list = made(ibv_get_device_list(&mut count), "the devices")?;
        let context = (std::slice::from_raw_parts(list, count as usize).iter())
            .find(|&&device| CStr::from_ptr((*device).name.as_ptr()).to_bytes() == name.as_bytes())
            .map(|&device| made(ibv_open_device(device), name));
        ibv_free_device_list(list);
        context.ok_or("there is no such device: ibv_devices lists them")?
    }
}

impl Loopback {
    fn connect(device: &str, gid_index: u8) -> Result<Self> {
        let context = open_device(device)?;
        let (mut init, mut port) = (ibv_qp_init_attr::default(), ibv_port_attr::default());
        (init.qp_type, init.sq_sig_all) = (IBV_QPT_RC, 1);
        (init.cap.max_send_wr, init.cap.max_send_sge) = (1, 1);
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = (1, 1);
        // SAFETY: each object is checked before it is used.
        let queue = unsafe {
            let pd = made(ibv_alloc_pd(context), "a protection domain")?;
            let cq = ibv_create_cq(context, 2, null_mut(), null_mut(), 0);
            (init.send_cq, init.recv_cq) = (made(cq, "a completion queue")?, cq);
            let qp = made(ibv_create_qp(pd, &mut init), "a queue pair")?;
            Self { pd, qp }
        };

        let mut attr = ibv_qp_attr::default();
        let path = &mut attr.ah_attr;
        // SAFETY: the device and the queue pair are open, and the outputs are ours.
        let mut failed = unsafe {
            attr.dest_qp_num = (*queue.qp).qp_num;
            ibv_query_port(context, PORT, (&raw mut port).cast()) != 0
                || ibv_query_gid(context, PORT, gid_index.into(), &mut path.grh.dgid) != 0
        };
        (path.is_global, path.port_num, path.dlid) = (1, PORT, port.lid);
        (path.grh.sgid_index, path.grh.hop_limit) = (gid_index, 1);
        (attr.port_num, attr.path_mtu) = (PORT, port.active_mtu);
        (attr.timeout, attr.retry_cnt) = (18, 7);
        (attr.min_rnr_timer, attr.rnr_retry) = (12, 7);

        let to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let to_receive = (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
            | (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        let to_send = (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY)
            | (IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
        for (state, fields) in [
            (IBV_QPS_INIT, to_init),
            (IBV_QPS_RTR, to_receive),
            (IBV_QPS_RTS, to_send),
        ] {
            attr.qp_state = state;
            // SAFETY: as above.
            failed |=
                unsafe { ibv_modify_qp(queue.qp, &mut attr, (IBV_QP_STATE | fields) as _) } != 0;
        }
        match failed {
            true => Err("cannot connect with that GID: ibv_devinfo -v lists them".into()),
            false => Ok(queue),
        }
    }

    fn send_and_receive(&self, from: &[u8], source: &Lease, to: &mut [u8], target: &Lease) {
        let entry = |addr: *const u8, len: usize, lease: &Lease| ibv_sge {
            addr: addr as u64,
            length: len as u32,
            lkey: lease.keys().lkey as u32,
        };
        let mut from = entry(from.as_ptr(), from.len(), source);
        let mut to = entry(to.as_mut_ptr(), to.len(), target);
        let (mut send, mut receive) = (ibv_send_wr::default(), ibv_recv_wr::default());
        (send.sg_list, send.num_sge, send.opcode) = (&raw mut from, 1, IBV_WR_SEND);
        (receive.sg_list, receive.num_sge) = (&raw mut to, 1);

        // SAFETY: both buffers stay borrowed until their work has completed, or the program ends.
        unsafe {
            // In C these three are inline functions, which call through this table.
            let (qp, ops) = (self.qp, &(*(*self.qp).context).ops);
            assert_eq!(ops.post_recv.unwrap()(qp, &mut receive, &mut null_mut()), 0);
            assert_eq!(ops.post_send.unwrap()(qp, &mut send, &mut null_mut()), 0);
            for _ in 0..2 {
                let (mut done, mut polled) = (ibv_wc::default(), 0);
                while polled == 0 {
                    polled = ops.poll_cq.unwrap()((*qp).send_cq, 1, &mut done);
                }
                assert_eq!((polled, done.status), (1, IBV_WC_SUCCESS));
            }
        }
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        // SAFETY: each goes after what was made from it, and is not used again.
        unsafe {
            let (context, cq) = ((*self.qp).context, (*self.qp).send_cq);
            ibv_destroy_qp(self.qp);
            ibv_destroy_cq(cq);
            ibv_dealloc_pd(self.pd);
            ibv_close_device(context);
        }
    }
}
