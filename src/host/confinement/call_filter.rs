//! The seccomp filter of each confined process: which system calls it may make.
//!
//! A refused call fails with `EPERM`. The network process has a list of allowed calls. QEMU and the
//! file server have a list of refused calls, because what they need differs between hosts.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;
use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

const REFUSE: SeccompAction = SeccompAction::Errno(libc::EPERM as u32);
/// The bits of a socket's type that are not flags.
const SOCKET_TYPE: SeccompCmpOp = MaskedEq(0xf);

/// Calls that make a socket or give one an address. io_uring can do both without a system call.
const SOCKETS: &[c_long] = &[
    libc::SYS_socket,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// Calls that reach the user's other processes, or the user's keyrings.
const OTHER_PROCESSES: &[c_long] = &[
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_pidfd_send_signal,
    libc::SYS_perf_event_open,
    libc::SYS_bpf,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

const PROGRAMS: &[c_long] = &[libc::SYS_execve, libc::SYS_execveat];

/// Calls that change a file without opening it. Landlock restricts only `truncate`, from Linux 6.2.
const FILE_ATTRIBUTES: &[c_long] = &[
    libc::SYS_truncate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    // fchmodat2, setxattrat, removexattrat and file_setattr, which the libc crate lacks. Their
    // numbers are the same on every architecture.
    452,
    463,
    466,
    469,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// The calls that the network process may make with any arguments.
const NETWORK_PROCESS: &[c_long] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_close,
    libc::SYS_fstat,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_shutdown,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_getsockname,
    libc::SYS_getpeername,
    libc::SYS_getsockopt,
    libc::SYS_setsockopt,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_eventfd2,
    libc::SYS_ppoll,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_gettimeofday,
    libc::SYS_getrandom,
    libc::SYS_brk,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_madvise,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    libc::SYS_restart_syscall,
    libc::SYS_exit,
    libc::SYS_exit_group,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

pub struct CallFilter(BpfProgram);

/// A test of one argument of a call: its index, a comparison and a value.
type Condition = (u8, SeccompCmpOp, c_int);

/// The calls that a filter matches.
#[derive(Default)]
struct Calls(BTreeMap<c_long, Vec<SeccompRule>>);

impl CallFilter {
    /// QEMU's own sandbox forbids it to run programs. This filter cannot, because it precedes `exec`.
    pub fn for_qemu() -> Result<Self> {
        let mut refused = sockets_and_other_processes()?;
        refused.add(FILE_ATTRIBUTES);
        refused.compile(REFUSE, SeccompAction::Allow)
    }

    pub fn for_file_server() -> Result<Self> {
        let mut refused = sockets_and_other_processes()?;
        refused.add(PROGRAMS);
        refused.add(&[libc::SYS_truncate, libc::SYS_tkill]);
        for call in [
            libc::SYS_kill,
            libc::SYS_tgkill,
            libc::SYS_rt_sigqueueinfo,
            libc::SYS_rt_tgsigqueueinfo,
        ] {
            refused.add_if(call, &[(0, Ne, own_pid())])?;
        }
        refused.compile(REFUSE, SeccompAction::Allow)
    }

    pub fn for_network_process() -> Result<Self> {
        let mut allowed = Calls::default();
        allowed.add(NETWORK_PROCESS);
        for (family, ping) in [
            (libc::AF_INET, libc::IPPROTO_ICMP),
            (libc::AF_INET6, libc::IPPROTO_ICMPV6),
        ] {
            for (kind, protocol) in [
                (libc::SOCK_STREAM, 0),
                (libc::SOCK_STREAM, libc::IPPROTO_TCP),
                (libc::SOCK_DGRAM, 0),
                (libc::SOCK_DGRAM, libc::IPPROTO_UDP),
                (libc::SOCK_DGRAM, ping),
            ] {
                let socket = [(0, Eq, family), (1, SOCKET_TYPE, kind), (2, Eq, protocol)];
                allowed.add_if(libc::SYS_socket, &socket)?;
            }
        }
        // `getifaddrs` binds a netlink socket. A filter cannot read the address, but an IP address
        // does not fit in that length.
        let routes = [(0, Eq, libc::AF_NETLINK), (2, Eq, libc::NETLINK_ROUTE)];
        allowed.add_if(libc::SYS_socket, &routes)?;
        let netlink_address = size_of::<libc::sockaddr_nl>() as c_int;
        allowed.add_if(libc::SYS_bind, &[(2, Eq, netlink_address)])?;
        // tokio makes a stream pair for signals. Such a socket cannot be connected to another.
        let pair = [(0, Eq, libc::AF_UNIX), (1, SOCKET_TYPE, libc::SOCK_STREAM)];
        allowed.add_if(libc::SYS_socketpair, &pair)?;

        // Other commands of `fcntl` and `ioctl` can make the kernel signal another process.
        for command in [
            libc::F_GETFD,
            libc::F_SETFD,
            libc::F_GETFL,
            libc::F_SETFL,
            libc::F_DUPFD_CLOEXEC,
        ] {
            allowed.add_if(libc::SYS_fcntl, &[(1, Eq, command)])?;
        }
        for request in [libc::FIONBIO, libc::FIONREAD, libc::TIOCOUTQ] {
            allowed.add_if(libc::SYS_ioctl, &[(1, Eq, request as c_int)])?;
        }
        for call in [libc::SYS_mmap, libc::SYS_mprotect] {
            allowed.add_if(call, &[(2, MaskedEq(libc::PROT_EXEC as u64), 0)])?;
        }
        // `abort` signals the process itself.
        allowed.add_if(libc::SYS_tgkill, &[(0, Eq, own_pid())])?;
        allowed.add_if(libc::SYS_prlimit64, &[(0, Eq, 0)])?;
        allowed.compile(SeccompAction::Allow, REFUSE)
    }

    /// Makes only system calls, so a child may call this between `fork` and `exec`.
    pub fn enforce(&self) -> io::Result<()> {
        match seccompiler::apply_filter(&self.0).map_err(|_| io::Error::last_os_error()) {
            // User-mode emulation hides seccomp from Lever. If the kernel itself lacks seccomp, no
            // VM runs unfiltered, because QEMU cannot start its own sandbox there.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
            applied => applied,
        }
    }
}

/// What both QEMU and the file server are refused.
fn sockets_and_other_processes() -> Result<Calls> {
    let mut refused = Calls::default();
    refused.add(SOCKETS);
    refused.add(OTHER_PROCESSES);
    // A stream pair leads nowhere else, but a datagram pair can send to any path.
    refused.add_if(libc::SYS_socketpair, &[(0, Ne, libc::AF_UNIX)])?;
    for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
        refused.add_if(libc::SYS_socketpair, &[(1, SOCKET_TYPE, kind)])?;
    }
    refused.add_if(libc::SYS_prlimit64, &[(0, Ne, 0)])?;
    Ok(refused)
}

impl Calls {
    fn add(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
    }

    /// Matches `call` if all of `conditions` hold, or all those of another `add_if`.
    fn add_if(&mut self, call: c_long, conditions: &[Condition]) -> Result<()> {
        let conditions = conditions
            .iter()
            .cloned()
            .map(|(index, comparison, value)| {
                let value = value.cast_unsigned().into();
                SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)
            });
        let rule = SeccompRule::new(conditions.collect::<Result<_, _>>()?)?;
        self.0.entry(call).or_default().push(rule);
        Ok(())
    }

    fn compile(self, matched: SeccompAction, otherwise: SeccompAction) -> Result<CallFilter> {
        let arch = std::env::consts::ARCH.try_into()?;
        let program = BpfProgram::try_from(SeccompFilter::new(self.0, otherwise, matched, arch)?)?;
        Ok(CallFilter([refuse_x32(), program].concat()))
    }
}

/// On x86_64 each call has a second number, for the x32 ABI, which a list of refused calls would
/// miss. seccompiler does not check for those numbers.
fn refuse_x32() -> BpfProgram {
    const X32_BIT: u32 = 0x4000_0000;
    let instruction = |code: u32, skip_if_false, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    vec![
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, X32_BIT),
        instruction(libc::BPF_RET | libc::BPF_K, 0, REFUSE.into()),
    ]
}

fn own_pid() -> c_int {
    std::process::id().cast_signed()
}
