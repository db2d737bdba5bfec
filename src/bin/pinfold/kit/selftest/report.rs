//! What the table found.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a change does to pages that are pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// Others take their place: a cache that misses it is stale.
    Replaces,
    /// They stay: under `module` it must cost no registration.
    Keeps,
    /// It depends on the kernel or the file system, or they leave and come back.
    MayReplace,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "verdict", content = "why")]
pub enum Verdict {
    /// The device saw the new bytes.
    Fresh,
    /// The device saw other bytes than the process.
    Stale(String),
    /// Stale, in a way that this watch is documented not to see.
    Exception(String),
    /// This kernel, device or user cannot make the change.
    Skipped(String),
    /// The case crashed or hung, a call failed, or the cache did not hit where it should.
    Failed(String),
}

impl Verdict {
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Fresh => ("fresh", ""),
            Self::Stale(why) => ("STALE", why),
            Self::Exception(why) => ("exception", why),
            Self::Skipped(why) => ("skipped", why),
            Self::Failed(why) => ("FAILED", why),
        }
    }
}

/// One case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// The kind of memory, and the change.
    pub name: String,
    /// How it ended.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// What the change does to pinned pages.
    pub effect: Effect,
    /// Whether an acquire hit before the change.
    pub cached: bool,
    /// Hits in the whole case.
    pub hits: u64,
    /// Registrations in the whole case.
    pub registrations: u64,
    /// How long it took.
    pub milliseconds: u64,
}

impl Row {
    /// Whether it shows a fault.
    pub fn is_bad(&self) -> bool {
        matches!(self.verdict, Verdict::Stale(_) | Verdict::Failed(_))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, why) = self.verdict.parts();
        let cached = if self.cached { "yes" } else { "no" };
        let (hits, registrations, name) = (self.hits, self.registrations, &self.name);
        write!(
            formatter,
            "{verdict:9} {cached:6} {hits:4} {registrations:4}  {name}"
        )?;
        match why {
            "" => Ok(()),
            why => write!(formatter, " ({why})"),
        }
    }
}

/// One run of the table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The watch that was in use.
    pub watch: String,
    /// The RDMA device, or `io_uring`.
    pub device: String,
    /// One for each case.
    pub rows: Vec<Row>,
}

impl Report {
    /// Whether some case ran, and none was stale or failed.
    pub fn passed(&self) -> bool {
        let ran = |row: &Row| !matches!(row.verdict, Verdict::Skipped(_));
        self.rows.iter().any(ran) && !self.rows.iter().any(Row::is_bad)
    }

    /// One line that counts the verdicts.
    pub fn summary(&self) -> String {
        let counts = ["fresh", "STALE", "FAILED", "exception", "skipped"].map(|verdict| {
            let rows = self.rows.iter();
            let count = rows.filter(|row| row.verdict.parts().0 == verdict).count();
            format!("{count} {}", verdict.to_lowercase())
        });
        format!("{} on {}: {}", self.watch, self.device, counts.join(", "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "result    cached hits regs  memory: change")?;
        for row in &self.rows {
            writeln!(formatter, "{row}")?;
        }
        formatter.write_str(&self.summary())
    }
}
