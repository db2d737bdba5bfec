//! What a check found.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::output::escaped;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Worth knowing, with nothing to mend.
    Note,
    /// pinfold works, but slower or with less than it could.
    Warn,
    /// Programs will get errors.
    Fail,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub text: String,
    /// Lines for a shell.
    pub mend: Vec<String>,
}

impl Finding {
    pub fn ok(check: &'static str, text: impl Display) -> Self {
        Self {
            check,
            status: Status::Ok,
            text: text.to_string(),
            mend: Vec::new(),
        }
    }

    pub fn note(check: &'static str, text: impl Display) -> Self {
        let status = Status::Note;
        Self {
            status,
            ..Self::ok(check, text)
        }
    }

    pub fn warn(check: &'static str, text: impl Display, mend: &[&str]) -> Self {
        Self {
            status: Status::Warn,
            mend: mend.iter().map(|&line| line.to_owned()).collect(),
            ..Self::ok(check, text)
        }
    }

    pub fn fail(check: &'static str, text: impl Display, mend: &[&str]) -> Self {
        let status = Status::Fail;
        Self {
            status,
            ..Self::warn(check, text, mend)
        }
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Warn => "WARN",
            Status::Fail => "FAIL",
        };
        writeln!(out, "{status:<6}{:<13}{}", self.check, escaped(&self.text))?;
        let mut lines = self.mend.iter();
        lines.try_for_each(|line| writeln!(out, "{:21}{}", "", escaped(line)))
    }
}

/// One word for a shell.
pub(super) fn quoted(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./:=".contains(&byte);
    match text.bytes().all(is_plain) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
