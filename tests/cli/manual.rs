//! Help, man pages and completions.

use std::fs;
use std::process::Command;

use crate::{assert_has, pinfold, run};

fn subcommands() -> Vec<String> {
    let (help, _) = run(&mut pinfold(&["--help"]), 0);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = names
        .filter(|name| *name != "help")
        .map(str::to_owned)
        .collect();
    assert!(names.contains(&"doctor".into()), "{help}");
    names
}

#[test]
fn every_subcommand_has_examples_and_a_man_page() {
    let folder = tempfile::tempdir().unwrap();
    run(pinfold(&["manual"]).arg(folder.path()), 0);
    let page = |name: &str| fs::read_to_string(folder.path().join(format!("{name}.1"))).unwrap();
    assert_eq!(page("pinfold"), run(&mut pinfold(&["manual"]), 0).0);
    for name in subcommands() {
        assert_has(&run(&mut pinfold(&[&name, "--help"]), 0).0, "Examples:");
        assert_has(&page(&format!("pinfold-{name}")), ".SH EXAMPLES");
    }
}

#[test]
fn bash_completes_an_option() {
    let (script, _) = run(&mut pinfold(&["completions", "Bash"]), 0);
    let typing = "COMP_WORDS=(pinfold doctor --se) COMP_CWORD=2; _pinfold pinfold --se doctor; echo ${COMPREPLY[@]}";
    let (completed, _) = run(Command::new("bash").args(["-c", &(script + typing)]), 0);
    assert_eq!(completed, "--self-test\n");
}

#[test]
fn the_manual_lists_every_setting_and_counter() {
    let manual = include_str!("../../docs/diagnosing.md");
    let source = include_str!("../../src/domain/settings.rs");
    let table = source
        .split_once("const SETTINGS")
        .unwrap()
        .1
        .split_once("];")
        .unwrap()
        .0;
    let is_name = |text: &&str| {
        text.bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
    };
    let settings: Vec<_> = table
        .split('"')
        .skip(1)
        .step_by(2)
        .filter(is_name)
        .collect();
    assert!(settings.contains(&"WATCH"));
    for name in settings {
        assert_has(manual, &format!("| `PINFOLD_{name}` |"));
    }
    for (name, _) in pinfold::Stats::default().iter() {
        assert_has(manual, &format!("`{name}`"));
    }
}
