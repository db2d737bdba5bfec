//! Queue pairs on Soft-RoCE.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::nic::verbs::Pd;
use crate::{Access, NicOptions, Registrar, Registration, Request};

const PATIENCE: Duration = Duration::from_secs(20);
const LEN: usize = 8192;

/// A port, a completion queue, and registered memory whose first half holds a pattern.
struct Rig {
    port: Port,
    cq: Arc<CompletionQueue>,
    memory: memmap2::MmapRaw,
    mr: Registration,
}

impl Rig {
    fn new() -> Self {
        let pd = Arc::new(Pd::open("rxe0", &NicOptions::default()).unwrap());
        let mut memory = memmap2::MmapMut::map_anon(LEN).unwrap();
        fastrand::Rng::with_seed(1).fill(&mut memory[..LEN / 2]);
        let request = Request::host(memory.as_ptr().addr(), LEN, Access::all());
        Self {
            port: Port::pick(&pd, PortChoice::default()).unwrap(),
            cq: CompletionQueue::new(&pd, 1024).unwrap(),
            // SAFETY: the memory is only used through raw pointers from here on.
            mr: unsafe { pd.register(&request) }.unwrap(),
            memory: memory.into(),
        }
    }

    fn connected(&self, options: &QueueOptions) -> [RcQueue; 2] {
        let ends = [(); 2].map(|()| RcQueue::new(&self.port, &self.cq, &self.cq, options).unwrap());
        for (end, peer) in [(0, 1), (1, 0)] {
            let address = Address::from_bytes(&ends[peer].address().to_bytes()).unwrap();
            ends[end].connect(&address).unwrap();
        }
        ends
    }

    /// The far end never connects, and so drops what arrives. It keeps its number from other tests' pairs.
    fn unanswered(&self, options: &QueueOptions) -> [RcQueue; 2] {
        let ends = [(); 2].map(|()| RcQueue::new(&self.port, &self.cq, &self.cq, options).unwrap());
        ends[0].connect(&ends[1].address()).unwrap();
        ends
    }

    fn local(&self, offset: usize, len: usize) -> Local {
        let (addr, lkey) = (self.memory.as_ptr().addr() + offset, self.mr.keys.lkey);
        Local { addr, len, lkey }
    }

    fn remote(&self, offset: usize) -> Remote {
        let (addr, rkey) = (self.local(offset, 0).addr as u64, self.mr.keys.rkey);
        Remote { addr, rkey }
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the tests stay within the mapping, and wait for their transfers.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(offset), len) }.to_vec()
    }

    fn post(&self, queue: &RcQueue, batch: &[Work]) -> Result<(), Refused> {
        // SAFETY: the memory outlives the queues.
        unsafe { queue.post(batch) }
    }

    /// Waits for a send with id 1 and a receive with id 2, and returns the receive.
    fn delivery(&self) -> Completion {
        let mut both = [(); 2].map(|()| self.cq.wait(PATIENCE).unwrap());
        both.sort_by_key(Completion::id);
        assert_eq!(both.map(|completion| completion.id()), [1, 2]);
        both[1]
    }
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_long_batch_completes_once_and_in_full() {
    let rig = Rig::new();
    let [near, _far] = rig.connected(&QueueOptions::default());
    let batch: Vec<_> = (0..100)
        .map(|n| {
            let (source, target) = (n * 40, LEN / 2 + n * 40);
            let work = match n % 2 {
                0 => Work::new(
                    n as u64,
                    Operation::Write(rig.remote(target)),
                    rig.local(source, 40),
                ),
                _ => Work::new(
                    n as u64,
                    Operation::Read(rig.remote(source)),
                    rig.local(target, 40),
                ),
            };
            Work {
                signalled: n == 99,
                ..work
            }
        })
        .collect();
    rig.post(&near, &batch).unwrap();
    assert_eq!(rig.cq.wait(PATIENCE).unwrap().id(), 99);
    assert_eq!(rig.bytes(LEN / 2, 4000), rig.bytes(0, 4000));
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn inline_sends_need_no_key_and_carry_an_immediate() {
    let rig = Rig::new();
    let [near, far] = rig.connected(&QueueOptions {
        max_inline: 1 << 20,
        ..Default::default()
    });
    assert!((32..1 << 20).contains(&near.max_inline()));
    // SAFETY: the memory outlives the queues.
    unsafe { far.post_receive(2, rig.local(LEN / 2, 100)) }.unwrap();
    let send = |len| Work {
        inline: true,
        immediate: Some(0x0102_0304),
        ..Work::new(
            1,
            Operation::Send,
            Local {
                lkey: 0,
                ..rig.local(0, len)
            },
        )
    };
    let refused = rig
        .post(&near, &[send(32), send(near.max_inline() + 1)])
        .unwrap_err();
    assert_eq!((refused.posted, refused.error.errno()), (0, libc::EMSGSIZE));
    rig.post(&near, &[send(32)]).unwrap();
    let received = rig.delivery();
    assert_eq!(
        (received.received(), received.immediate()),
        (32, Some(0x0102_0304))
    );
    assert_eq!(received.queue(), far.number());
    assert_eq!(rig.bytes(LEN / 2, 32), rig.bytes(0, 32));
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_full_queue_says_how_much_it_took_and_abort_flushes_that() {
    let rig = Rig::new();
    let [near, _far] = rig.unanswered(&QueueOptions {
        send_depth: 40,
        timeout: Duration::from_secs(3600),
        ..Default::default()
    });
    // None of these can complete. A peer with no receive posted would do as well, but Linux 5.10's
    // Soft-RoCE then retries within the call that posts, and never returns.
    let batch = [Work::new(0, Operation::Send, rig.local(0, 8)); 200];
    let refused = rig.post(&near, &batch).unwrap_err();
    assert_eq!(refused.error.errno(), libc::EAGAIN);
    assert!((near.send_depth() as usize..200).contains(&refused.posted));
    near.abort().unwrap();
    for _ in 0..refused.posted {
        assert_eq!(
            rig.cq.wait(PATIENCE).err().unwrap().errno(),
            libc::ECANCELED
        );
    }
    assert!(
        rig.cq
            .poll(&mut [Completion::default()])
            .unwrap()
            .is_empty()
    );
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_silent_peer_fails_the_request() {
    let rig = Rig::new();
    let timeout = Duration::from_millis(200);
    let [near, _far] = rig.unanswered(&QueueOptions {
        timeout,
        ..Default::default()
    });
    rig.post(
        &near,
        &[Work::new(
            0,
            Operation::Write(rig.remote(8)),
            rig.local(0, 8),
        )],
    )
    .unwrap();
    let error = rig.cq.wait(PATIENCE).err().unwrap();
    assert_eq!(error.errno(), libc::ETIMEDOUT);
    assert!(error.to_string().contains("retry"), "{error}");
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn a_datagram_arrives_behind_its_header() {
    let rig = Rig::new();
    let options = QueueOptions::default();
    let [near, far] =
        [(); 2].map(|()| UdQueue::new(&rig.port, &rig.cq, &rig.cq, &options).unwrap());
    let route = near.route_to(&far.address()).unwrap();
    let send = |len| [Work::new(1, Operation::Send, rig.local(0, len))];
    // SAFETY: the memory and the route outlive the requests.
    unsafe {
        far.post_receive(2, rig.local(LEN / 2, LEN / 2)).unwrap();
        let refused = near
            .post(&route, &send(near.max_message() + 1))
            .unwrap_err();
        assert_eq!(refused.error.errno(), libc::EMSGSIZE);
        near.post(&route, &send(900)).unwrap();
    }
    let received = rig.delivery();
    assert_eq!(received.received(), UdQueue::HEADER + 900);
    assert_eq!(received.source(), near.address().number);
    assert_eq!(rig.bytes(LEN / 2 + UdQueue::HEADER, 900), rig.bytes(0, 900));
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn the_ipv4_gid_is_picked_and_wrong_choices_are_named() {
    let rig = Rig::new();
    assert_eq!((rig.port.number, rig.port.gid_index), (1, 1));
    let refusal = |port, gid_index| {
        Port::pick(
            rig.port.pd(),
            PortChoice {
                port,
                gid_index,
                ..PortChoice::default()
            },
        )
        .err()
        .unwrap()
        .to_string()
    };
    assert!(refusal(Some(2), None).contains("rxe0 has no port 2"));
    assert!(refusal(None, Some(200)).contains("no GID at index 200"));
}
