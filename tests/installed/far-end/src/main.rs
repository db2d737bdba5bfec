//! usage: far-end NIC PEER_QUEUE ROUNDS LEN
//!
//! Prints its queue pair's number, then checks each message and answers with its complement.

use std::error::Error;
use std::time::{Duration, Instant};

use ibverbs::{CompletionQueue, QueuePairEndpoint, ibv_wc};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const GID_INDEX: u32 = 1;

fn wait(completions: &CompletionQueue<'_>) -> Result<()> {
    let (started, mut done) = (Instant::now(), [ibv_wc::default()]);
    while completions.poll(&mut done)?.is_empty() {
        assert!(
            started.elapsed() < Duration::from_secs(30),
            "no completion came"
        );
        std::thread::sleep(Duration::from_micros(500));
    }
    assert_eq!(done[0].error(), None);
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [nic, peer, rounds, len] = &arguments[..] else {
        return Err("usage: far-end NIC PEER_QUEUE ROUNDS LEN".into());
    };
    let devices = ibverbs::devices()?;
    let device = devices.iter().find(|device| {
        device
            .name()
            .is_some_and(|name| name.to_bytes() == nic.as_bytes())
    });
    let context = device.ok_or("there is no such device")?.open()?;
    let (pd, sends, receives) = (
        context.alloc_pd()?,
        context.create_cq(2, 0)?,
        context.create_cq(2, 1)?,
    );
    let mut builder = pd.create_qp(&sends, &receives, ibverbs::ibv_qp_type::IBV_QPT_RC);
    let prepared = builder.set_gid_index(GID_INDEX).set_timeout(18).build()?;
    let own = prepared.endpoint();
    let mut queue = prepared.handshake(QueuePairEndpoint {
        num: peer.parse()?,
        ..own
    })?;
    let (mut message, mut answer) = (
        pd.allocate::<u8>(len.parse()?)?,
        pd.allocate::<u8>(len.parse()?)?,
    );

    // SAFETY: here and below, a buffer is left alone until its request completes.
    unsafe { queue.post_receive(&mut message, .., 0) }?;
    println!("{}", own.num);
    for round in 0..rounds.parse()? {
        wait(&receives)?;
        for (at, (&got, answer)) in message.iter().zip(answer.iter_mut()).enumerate() {
            assert_eq!(
                got,
                (at % 251 + round) as u8,
                "byte {at} of message {round}"
            );
            *answer = !got;
        }
        // SAFETY: as above.
        unsafe { queue.post_receive(&mut message, .., 0) }?;
        // SAFETY: as above.
        unsafe { queue.post_send(&mut answer, .., 0) }?;
        wait(&sends)?;
    }
    // Its last receive is still posted, so it goes ahead of the buffers.
    drop(queue);
    Ok(())
}
