//! Processes that belong to no job. The target writes its bytes to a file, and takes greetings from
//! whoever adds them, for as long as it runs:
//!
//!     peers target /tmp/target.bytes &
//!     peers greet /tmp/target.bytes
//!
//! On a machine with no RDMA device, set `PINFOLD_FABRIC=tcp`.

use std::time::Duration;
use std::{env, fs, process};

use pinfold::rma::{MemoryKind, Team, TeamOptions};
use pinfold::space::Space;
use pinfold::{Config, Domain, NicOptions};

/// The segment starts with a count of the lines that have been claimed, and the lines follow.
const LINE: u64 = 64;
const LINES: u64 = 1024;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let usage = "usage: peers target|greet FILE";
    let [_, role, file] = &env::args().collect::<Vec<_>>()[..] else {
        return Err(usage.into());
    };
    let domain = Domain::open(&Config::default())?;
    domain.add_all_devices(&NicOptions::default())?;
    let team = Team::new(&domain, 0, 1, &TeamOptions::default())?;
    let endpoint = team.endpoint(&[])?;

    match role.as_str() {
        "target" => {
            let segment =
                MemoryKind::new(&domain, Space::Host)?.allocate(((LINES + 1) * LINE) as usize)?;
            fs::write(file, team.export(&[endpoint.bind(&segment)?])?)?;
            while let Some(notice) = team.receive_notice(Duration::MAX)? {
                let (offset, mut line) = (
                    u64::from_le_bytes(notice.bytes[..].try_into()?),
                    [0; LINE as usize],
                );
                segment.read(offset as usize, &mut line)?;
                println!(
                    "rank {} says: {}",
                    notice.rank,
                    str::from_utf8(&line)?.trim_end()
                );
            }
        }
        "greet" => {
            let target = team.remote(team.add_peer(&fs::read(file)?)?, 0)?;
            let offset = (1 + endpoint.fetch_add(&target, 0, 1)? % LINES) * LINE;
            let line = format!("{:64}", format!("hello from process {}", process::id()));
            endpoint.put_and_notify(&target, offset, line.as_bytes(), &offset.to_le_bytes())?;
        }
        _ => return Err(usage.into()),
    }
    Ok(())
}
