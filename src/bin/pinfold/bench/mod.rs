//! `pinfold bench`: what a hit and a miss cost on this machine.

mod play;
mod recording;
mod replay;

use std::fmt::{self, Display, Formatter};
use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use io_uring::IoUring;
use memmap2::MmapMut;
use pinfold::{Access, Domain, Error, Nic, NicOptions, Result};
use serde::Serialize;

use crate::arguments::rdma_device;
use crate::kit::IO_URING;
use crate::kit::loopback::BareMr;
use crate::kit::verbs::RawPd;
use crate::memlock;
use crate::output::{escaped, is_emulated, print, rounded_size};
use crate::verbs_config::verbs_config;

const EXAMPLES: &str = "\
Examples:
  pinfold bench                       on the first RDMA device, else on an io_uring
  pinfold bench --nic mlx5_1 --json
  PINFOLD_WATCH=none pinfold bench    what the cache saves
  pinfold bench --replay rec          how large a cache the recordings in that folder need
  pinfold bench --replay rec --max-bytes 64M,256M,1G";

const HIT_SIZE: usize = 64 << 10;
const MISS_SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 16 << 20];
/// How long each figure is measured for.
const SPAN: Duration = Duration::from_millis(300);
const FEWEST_SAMPLES: usize = 5;

/// Time a hit, and a miss beside the bare registration; or replay a recording at any limit
///
/// A hit is an acquire and a release. Each figure is a median.
#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub(super) struct Options {
    /// An RDMA device, or io_uring [default: the first RDMA device, else io_uring]
    #[arg(long, value_name = "NAME")]
    nic: Option<String>,
    #[command(flatten)]
    replay: replay::Options,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    nic: String,
    watch: &'static str,
    kernel_registration: bool,
    emulated: bool,
    hits: Vec<Hit>,
    misses: Vec<Miss>,
    /// Sizes that `RLIMIT_MEMLOCK` has no room for.
    skipped_sizes: Vec<usize>,
}

#[derive(Serialize)]
struct Hit {
    threads: usize,
    /// As each thread sees it.
    nanoseconds: f64,
    /// Of the acquires, from 0 to 1.
    hit_rate: f64,
}

#[derive(Serialize)]
struct Miss {
    size: usize,
    microseconds: f64,
    bare_microseconds: f64,
}

struct Rig {
    domain: Domain,
    nic: Nic,
    bare: Bare,
}

/// The same kind of NIC, with no cache before it.
enum Bare {
    Verbs(Arc<RawPd>),
    Ring(Box<IoUring>),
}

impl Bare {
    /// Registers the memory and deregisters it. Gives the seconds that registering took.
    fn time_registration(&self, memory: &mut [u8]) -> Result<f64> {
        let (start, len) = (memory.as_mut_ptr(), memory.len());
        match self {
            Self::Verbs(pd) => {
                let addr = start.expose_provenance();
                // SAFETY: no remote right is asked for, and no request uses the key.
                let register = || unsafe { BareMr::new(pd, addr, len, Access::LOCAL_WRITE) };
                Ok(seconds_for(register)?.0)
            }
            Self::Ring(ring) => {
                let set_buffer = |iov_base, iov_len| {
                    let buffer = [libc::iovec { iov_base, iov_len }];
                    // SAFETY: no request uses the buffer.
                    unsafe { ring.submitter().register_buffers_update(0, &buffer, None) }
                        .map_err(|error| Error::system(error, "io_uring refused the buffer"))
                };
                let (seconds, ()) = seconds_for(|| set_buffer(start.cast(), len))?;
                set_buffer(std::ptr::null_mut(), 0).map(|()| seconds)
            }
        }
    }
}

/// Takes samples for [`SPAN`], and gives the median of each of their parts.
fn medians<const N: usize>(mut sample: impl FnMut() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let (started, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < FEWEST_SAMPLES || started.elapsed() < SPAN {
        samples.push(sample()?);
    }
    Ok(std::array::from_fn(|part| {
        samples.sort_by(|left, right| left[part].total_cmp(&right[part]));
        samples[samples.len() / 2][part]
    }))
}

fn seconds_for<R>(work: impl FnOnce() -> Result<R>) -> Result<(f64, R)> {
    let started = Instant::now();
    work().map(|result| (started.elapsed().as_secs_f64(), result))
}

fn touched(len: usize) -> Result<MmapMut> {
    let mut memory =
        MmapMut::map_anon(len).map_err(|error| Error::system(error, "cannot map a buffer"))?;
    memory.fill(1);
    Ok(memory)
}

impl Rig {
    fn open(device: Option<&str>) -> Result<Self> {
        let domain = Domain::open(&verbs_config())?;
        if let Some(name) = device {
            let nic = domain.add_device(name, &NicOptions::default())?;
            // SAFETY: `Self` keeps the domain for as long as it makes registrations.
            let bare = Bare::Verbs(Arc::new(unsafe { RawPd::borrow(domain.raw_pd(nic)?) }?));
            return Ok(Self { domain, nic, bare });
        }
        let ring = || {
            IoUring::new(1).map_err(|error| {
                Error::system(error, "cannot make an io_uring")
                    .remedy("name an RDMA device with --nic")
            })
        };
        let nic = domain.add_io_uring(&ring()?, 16)?;
        let bare = ring()?;
        bare.submitter()
            .register_buffers_sparse(16)
            .map_err(|error| {
                Error::system(error, "cannot give the io_uring a table of fixed buffers")
            })?;
        let bare = Bare::Ring(Box::new(bare));
        Ok(Self { domain, nic, bare })
    }

    fn time_hits(&self, threads: usize) -> Result<Hit> {
        let (memory, start) = (touched(HIT_SIZE)?, Barrier::new(threads));
        let once = || {
            self.domain
                .acquire_slice(self.nic, black_box(&memory[..]))
                .map(|lease| black_box(lease.keys()))
        };
        once()?;
        let before = self.domain.stats();
        // A batch must be long beside the clock, unless it is all registrations.
        let batch = if before.regions > 0 { 2000 } else { 10 };
        let time = || {
            start.wait();
            medians(|| Ok([seconds_for(|| (0..batch).try_for_each(|_| once().map(drop)))?.0]))
        };
        let [seconds] = thread::scope(|scope| {
            (1..threads).for_each(|_| drop(scope.spawn(time)));
            time()
        })?;
        let after = self.domain.stats();
        let (hits, misses) = (after.hits - before.hits, after.misses - before.misses);
        Ok(Hit {
            threads,
            nanoseconds: seconds * 1e9 / f64::from(batch),
            hit_rate: hits as f64 / (hits + misses) as f64,
        })
    }

    /// Deregistering is left out, on both sides.
    fn time_miss(&self, size: usize) -> Result<Miss> {
        let mut memory = touched(size)?;
        let [cached, bare] = medians(|| {
            self.domain.flush()?;
            let (cached, _) =
                seconds_for(|| self.domain.acquire_slice_mut(self.nic, &mut memory[..]))?;
            self.domain.flush()?;
            Ok([cached, self.bare.time_registration(&mut memory)?])
        })?;
        Ok(Miss {
            size,
            microseconds: cached * 1e6,
            bare_microseconds: bare * 1e6,
        })
    }
}

pub(super) fn run(options: &Options) -> Result<()> {
    if options.replay.is_asked_for() {
        return options.replay.run(options.json);
    }
    let first_device = || pinfold::rdma_devices().ok()?.into_iter().next();
    let name = options.nic.clone().or_else(first_device);
    let device = name.as_deref().and_then(rdma_device);
    let rig = Rig::open(device)?;
    let room = memlock::limit().map_or(u64::MAX, |limit| limit / 4);
    let (sizes, skipped_sizes): (Vec<_>, _) = MISS_SIZES
        .into_iter()
        .partition(|&size| size as u64 <= room);
    let report = Report {
        nic: device.unwrap_or(IO_URING).into(),
        watch: rig.domain.watch().name(),
        kernel_registration: rig.domain.registers_in_kernel(rig.nic)?,
        emulated: is_emulated(),
        hits: [1, 2]
            .into_iter()
            .map(|threads| rig.time_hits(threads))
            .collect::<Result<_>>()?,
        misses: sizes
            .into_iter()
            .map(|size| rig.time_miss(size))
            .collect::<Result<_>>()?,
        skipped_sizes,
    };
    let text = match options.json {
        true => format!("{:#}\n", serde_json::json!(report)),
        false => report.to_string(),
    };
    print(&text).map(drop)
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let path = if self.kernel_registration {
            ", registered by the module"
        } else {
            ""
        };
        writeln!(out, "{}{path}; watch {}", escaped(&self.nic), self.watch)?;
        if self.emulated {
            writeln!(
                out,
                "The timings are emulated: they say nothing of real hardware."
            )?;
        }
        writeln!(out, "\nthreads   acquire + release       hits")?;
        for Hit {
            threads,
            nanoseconds,
            hit_rate,
        } in &self.hits
        {
            writeln!(
                out,
                "{threads:>7} {nanoseconds:>16.1} ns {:>9.0}%",
                hit_rate * 100.0
            )?;
        }
        writeln!(out, "\n   size         miss   bare registration   ratio")?;
        for Miss {
            size,
            microseconds: miss,
            bare_microseconds: bare,
        } in &self.misses
        {
            writeln!(
                out,
                "{:>7} {miss:>9.1} µs {bare:>16.1} µs {:>6.2}x",
                rounded_size(*size as u64),
                miss / bare
            )?;
        }
        let skip = |size: &usize| {
            writeln!(
                out,
                "{:>7}   skipped: raise `ulimit -l`",
                rounded_size(*size as u64)
            )
        };
        self.skipped_sizes.iter().try_for_each(skip)
    }
}
