//! Each rank puts a greeting in the next rank's segment, and says so with a notice. Start one process
//! for each rank:
//!
//!     put_get 10.0.0.1:7471 RANK SIZE
//!
//! On a machine with no RDMA device, set `PINFOLD_FABRIC=tcp`.

use std::time::Duration;

use pinfold::rma::{MemoryKind, TcpGather, Team, TeamOptions};
use pinfold::space::Space;
use pinfold::{Config, Domain, NicOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, address, rank, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: put_get ADDRESS_OF_RANK_0:PORT RANK SIZE".into());
    };
    let (rank, size) = (rank.parse()?, size.parse()?);

    let domain = Domain::open(&Config::default())?;
    domain.add_all_devices(&NicOptions::default())?;
    let mut gather = TcpGather::join(address, rank, size, Duration::from_secs(60))?;
    let team = Team::new(&domain, rank, size, &TeamOptions::default())?;
    let endpoint = team.endpoint(&[])?;
    let segment = endpoint.attach(&MemoryKind::new(&domain, Space::Host)?, 100, &mut gather)?;

    let next = team.remote((rank + 1) % size, 0)?;
    let greeting = format!("hello from rank {rank:<5}");
    endpoint.put_and_notify(&next, 0, greeting.as_bytes(), b"done")?;
    let mut bytes = vec![0; greeting.len()];
    endpoint.get(&next, 0, &mut bytes)?;
    assert_eq!(bytes, greeting.as_bytes());

    team.receive_notice(Duration::from_secs(60))?
        .ok_or("no greeting came")?;
    segment.read(0, &mut bytes)?;
    println!("rank {rank} has: {}", String::from_utf8(bytes)?.trim_end());
    // No peer is still at work on this rank.
    gather.barrier()?;
    Ok(())
}
