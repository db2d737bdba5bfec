//! The `pinfold` command.

pub mod loopback;

use std::process::ExitCode;

use clap::Parser;

/// A memory-registration cache for RDMA.
#[derive(Parser)]
#[command(name = "pinfold", version, arg_required_else_help = true)]
struct Cli {}

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
