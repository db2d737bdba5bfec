//! Real seccomp filters. Each applies to the calling thread, and to those that it starts.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

const NUMBER: u32 = 0;

const fn low_half_of_argument(index: u32) -> u32 {
    16 + 8 * index + if cfg!(target_endian = "big") { 4 } else { 0 }
}

fn step(code: u32, k: u32, skip_if_unequal: usize) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_unequal as u8,
        k,
    }
}

/// Gives `action` to a call whose fields all match one of the rules, and `otherwise` to the rest.
fn install(rules: &[Vec<(u32, u32)>], action: u32, otherwise: u32) {
    let mut program = Vec::new();
    for rule in rules {
        for (index, &(field, value)) in rule.iter().enumerate() {
            program.push(step(BPF_LD | BPF_W | BPF_ABS, field, 0));
            program.push(step(
                BPF_JMP | BPF_JEQ | BPF_K,
                value,
                2 * (rule.len() - index) - 1,
            ));
        }
        program.push(step(BPF_RET | BPF_K, action, 0));
    }
    program.push(step(BPF_RET | BPF_K, otherwise, 0));
    // Leaked, since freeing it could be a system call.
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.leak().as_mut_ptr(),
    };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the program, which is as long as it says.
    let installed = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    };
    assert_eq!(installed, 0);
}

fn by_number(calls: &[c_long]) -> Vec<Vec<(u32, u32)>> {
    calls
        .iter()
        .map(|&call| vec![(NUMBER, call as u32)])
        .collect()
}

fn refuse(rules: &[Vec<(u32, u32)>]) {
    install(
        rules,
        libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        libc::SECCOMP_RET_ALLOW,
    );
}

pub fn deny(calls: &[c_long]) {
    refuse(&by_number(calls));
}

pub fn deny_rdma_netlink() {
    refuse(&[vec![
        (NUMBER, libc::SYS_socket as u32),
        (low_half_of_argument(0), libc::AF_NETLINK as u32),
        (low_half_of_argument(2), libc::NETLINK_RDMA as u32),
    ]]);
}

/// Turns every system call into `SIGSYS`, but those that leave the handler and the thread.
pub fn trap_all() {
    let allowed = by_number(&[libc::SYS_rt_sigreturn, libc::SYS_exit]);
    install(
        allowed.leak(),
        libc::SECCOMP_RET_ALLOW,
        libc::SECCOMP_RET_TRAP,
    );
}
