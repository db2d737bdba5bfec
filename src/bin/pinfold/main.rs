//! The `pinfold` command: a client of the library's public API.

mod arguments;
mod bench;
mod doctor;
mod kit;
mod manual;
// Shared with the library, so that the command sizes its runs by the limit that the cache obeys.
#[path = "../../sys/memlock.rs"]
mod memlock;
mod output;
mod pingpong;
mod run;
#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../../spelling.rs"]
mod spelling;
mod stat;
mod verbs_config;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A memory-registration cache for RDMA.
#[derive(Parser)]
#[command(name = "pinfold", version, arg_required_else_help = true)]
#[command(after_help = manual::OVERVIEW)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Options),
    Pingpong(pingpong::Options),
    Bench(bench::Options),
    Doctor(doctor::Options),
    Stat(stat::Options),
    Completions(manual::Completions),
    Manual(manual::Manual),
}

/// Exits with 1 on failure, and 2 on bad usage.
fn main() -> ExitCode {
    output::show_warnings();
    let outcome = match Cli::parse().command {
        Command::Run(options) => Ok(run::run(&options)),
        Command::Pingpong(options) => pingpong::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Bench(options) => bench::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Doctor(options) => doctor::run(&options),
        Command::Stat(options) => stat::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Completions(options) => options.run(Cli::command()).map(|()| ExitCode::SUCCESS),
        Command::Manual(options) => options.run(Cli::command()).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("pinfold: {error}");
        ExitCode::FAILURE
    })
}
