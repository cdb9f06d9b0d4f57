//! Tries each action in a confined child process, and as a control in a child that is not confined.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;

use libc::{c_int, c_long};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, getppid};
use socket2::{Domain, Socket, Type};

use super::call_filter::CallFilter;
use super::file_rules::FileRules;
use super::landlock_version;
use crate::host::programs;
use crate::util::process::{STALL_LIMIT, check};

type Action<'a> = &'a dyn Fn() -> io::Result<()>;

/// Returns the error number of `action`, or 0.
fn in_child(confine: &dyn Fn(), action: Action) -> i32 {
    // SAFETY: the child uses no lock but the allocator's, which libc resets, and ends with `_exit`.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                confine();
                action().map_or_else(|error| error.raw_os_error().unwrap(), |()| 0)
            }));
            // SAFETY: `_exit` is safe to call at any time.
            unsafe { libc::_exit(result.unwrap_or(255)) }
        }
        ForkResult::Parent { child } => match waitpid(child, None).unwrap() {
            WaitStatus::Exited(_, code) if code != 255 => code,
            other => panic!("the child ended with {other:?}"),
        },
    }
}

fn assert_allowed(confine: &dyn Fn(), name: &str, action: Action) {
    assert_eq!(in_child(confine, action), 0, "{name}");
}

fn assert_refused(confine: &dyn Fn(), name: &str, action: Action) {
    assert_allowed(&|| (), &format!("the control of {name}"), action);
    let error = in_child(confine, action);
    assert!(
        [libc::EPERM, libc::EACCES].contains(&error),
        "{name}: {error}"
    );
}

/// For a call that a host may lack or forbid. Its arguments are invalid, so the kernel's own answer
/// differs from the filter's, except in a container that has a filter too.
fn assert_call_refused(confine: &dyn Fn(), number: c_long, first: c_int, second: c_int) {
    // SAFETY: no argument is a pointer to memory of this process.
    let call = || check(unsafe { libc::syscall(number, first, second, 0, 0, 0, 0) });
    if in_child(&|| (), &call) == libc::EPERM {
        eprintln!("no control for call {number}: this host refuses it to every process");
    }
    assert_eq!(in_child(confine, &call), libc::EPERM, "call {number}");
}

/// A user's files and listeners, with a tree beside them.
struct Host {
    dir: tempfile::TempDir,
    tcp: TcpListener,
    udp: UdpSocket,
    _unix: (UnixListener, UnixDatagram),
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("tree")).unwrap();
        for name in ["key", "disk", "kernel"] {
            fs::write(dir.path().join(name), name).unwrap();
        }
        Self {
            tcp: TcpListener::bind("127.0.0.1:0").unwrap(),
            udp: UdpSocket::bind("127.0.0.1:0").unwrap(),
            _unix: (
                UnixListener::bind(dir.path().join("stream")).unwrap(),
                UnixDatagram::bind(dir.path().join("datagram")).unwrap(),
            ),
            dir,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn dial_tcp(&self) -> io::Result<()> {
        TcpStream::connect(self.tcp.local_addr()?).map(drop)
    }

    fn send_udp(&self) -> io::Result<()> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.connect(&self.udp.local_addr()?.into())?;
        socket.send(b"x").map(drop)
    }

    fn assert_common_refusals(&self, confine: &dyn Fn()) {
        assert_refused(confine, "a unix socket", &|| {
            UnixStream::connect(self.path("stream")).map(drop)
        });
        assert_refused(confine, "a datagram pair", &|| {
            let (socket, _) = UnixDatagram::pair()?;
            socket.send_to(b"x", self.path("datagram")).map(drop)
        });
        assert_refused(confine, "a TCP port", &|| {
            TcpListener::bind("127.0.0.1:0").map(drop)
        });
        assert_refused(confine, "a UDP port", &|| {
            UdpSocket::bind("127.0.0.1:0").map(drop)
        });
        for (call, first, second) in [
            (libc::SYS_socket, libc::AF_PACKET, -1),
            (libc::SYS_socket, libc::AF_VSOCK, -1),
            (libc::SYS_socket | 0x4000_0000, libc::AF_UNIX, -1),
            (libc::SYS_io_uring_setup, 0, 0),
            (libc::SYS_ptrace, libc::PTRACE_PEEKDATA as c_int, -1),
            (libc::SYS_process_vm_readv, -1, 0),
            (libc::SYS_pidfd_getfd, -1, 0),
            (libc::SYS_prlimit64, -1, 0),
            (libc::SYS_keyctl, -1, 0),
        ] {
            assert_call_refused(confine, call, first, second);
        }
        assert_allowed(confine, "a stream pair", &|| UnixStream::pair().map(drop));
    }

    fn assert_no_ip_sockets(&self, confine: &dyn Fn()) {
        assert_refused(confine, "TCP", &|| self.dial_tcp());
        assert_refused(confine, "UDP", &|| self.send_udp());
    }

    fn assert_no_files(&self, confine: &dyn Fn()) {
        let of_parent = |name| PathBuf::from(format!("/proc/{}/{name}", std::process::id()));
        for path in [
            self.path("key"),
            "/etc/passwd".into(),
            of_parent("environ"),
            of_parent("cmdline"),
        ] {
            let name = path.display().to_string();
            assert_refused(confine, &name, &|| File::open(&path).map(drop));
        }
        assert_refused(confine, "a new file", &|| fs::write(self.path("new"), ""));
        assert_refused(confine, "a listing", &|| {
            fs::read_dir(self.dir.path()).map(drop)
        });
    }
}

fn signal_parent() -> io::Result<()> {
    Ok(nix::sys::signal::kill(getppid(), None)?)
}

fn run_a_program() -> io::Result<()> {
    let Err(error) = nix::unistd::execv(c"/bin/sh", &[c"sh", c"-c", c":"]);
    Err(error.into())
}

#[test]
fn the_network_process_can_only_dial_out() {
    let host = Host::new();
    // The filter is tried alone too, because it must be enough on a kernel without Landlock.
    let filter_only = || {
        CallFilter::for_network_process()
            .unwrap()
            .enforce()
            .unwrap()
    };
    let whole = || super::network_process().unwrap();
    for confine in [&filter_only as &dyn Fn(), &whole] {
        host.assert_common_refusals(confine);
        host.assert_no_files(confine);
        assert_refused(confine, "a signal", &signal_parent);
        assert_refused(confine, "a program", &run_a_program);
        assert_call_refused(confine, libc::SYS_listen, -1, 0);
        assert_call_refused(confine, libc::SYS_fcntl, -1, libc::F_SETOWN);
        assert_allowed(confine, "UDP", &|| host.send_udp());
        assert_allowed(confine, "addresses", &|| if_addrs::get_if_addrs().map(drop));
        assert_allowed(confine, "TCP in and out", &|| {
            let at: SocketAddr = host.tcp.local_addr()?;
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let dialled = runtime.enable_all().build()?;
            let _stream = dialled.block_on(async { tokio::net::TcpStream::connect(at).await })?;
            host.tcp.accept().map(drop)
        });
    }
}

#[test]
fn the_file_server_has_no_sockets_and_reaches_no_other_process() {
    let host = Host::new();
    let confine = || CallFilter::for_file_server().unwrap().enforce().unwrap();
    host.assert_common_refusals(&confine);
    host.assert_no_ip_sockets(&confine);
    assert_refused(&confine, "a signal", &signal_parent);
    assert_refused(&confine, "a program", &run_a_program);
}

#[test]
fn landlock_confines_the_server_to_the_tree() {
    let host = Host::new();
    let confine = || super::file_server(&File::open(host.path("tree")).unwrap()).unwrap();
    assert_allowed(&confine, "the tree", &|| {
        fs::create_dir(host.path("tree/dir"))?;
        fs::write(host.path("tree/file"), "text")?;
        fs::rename(host.path("tree/file"), host.path("tree/dir/file"))
    });
    host.assert_no_ip_sockets(&confine);
    if landlock_version() >= Some(2) {
        host.assert_no_files(&confine);
    }
}

#[test]
fn qemu_has_no_sockets_and_changes_no_files_attributes() {
    let host = Host::new();
    let confine = || CallFilter::for_qemu().unwrap().enforce().unwrap();
    host.assert_common_refusals(&confine);
    host.assert_no_ip_sockets(&confine);
    assert_refused(&confine, "chmod", &|| {
        fs::set_permissions(host.path("key"), PermissionsExt::from_mode(0o644))
    });
}

#[test]
fn qemu_reopens_its_own_files_and_no_others() {
    let host = Host::new();
    let disk = File::options().append(true).open(host.path("disk"));
    let kernel = File::open(host.path("kernel"));
    let inherited = [disk.unwrap().into(), kernel.unwrap().into()];
    let rules = FileRules::for_qemu(&[], &inherited).unwrap();
    let confine = || rules.enforce().unwrap();
    assert_allowed(&confine, "its own files", &|| {
        fs::read(host.path("kernel"))?;
        fs::read(host.path("disk"))?;
        fs::write(host.path("disk"), "")
    });
    let ask_kvm = || {
        const KVM_GET_API_VERSION: c_long = 0xAE00;
        let kvm = File::options().read(true).write(true).open("/dev/kvm")?;
        // SAFETY: this request takes no argument.
        check(unsafe { libc::syscall(libc::SYS_ioctl, kvm.as_raw_fd(), KVM_GET_API_VERSION, 0) })
    };
    assert_eq!(in_child(&confine, &ask_kvm), in_child(&|| (), &ask_kvm));
    if landlock_version().is_some() {
        host.assert_no_files(&confine);
        assert_refused(&confine, "a read-only file", &|| {
            fs::write(host.path("kernel"), "")
        });
    }
    if landlock_version() >= Some(6) {
        assert_refused(&confine, "a signal", &signal_parent);
    }
}

/// The script is outside the system's directories, and so is the copy of QEMU that it starts.
#[test]
fn a_confined_qemu_starts_through_a_wrapper_under_another_prefix() {
    let host = Host::new();
    let installed = programs::find(&format!("qemu-system-{}", std::env::consts::ARCH))
        .expect("the tests need QEMU");
    let (wrapper, copy) = (host.path("wrapper"), host.path("tree/emulator"));
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = -L ] || cat \"$1\" {key}\nexec {copy} --version\n",
        key = host.path("key").display(),
        copy = copy.display()
    );
    // Another process writes the programs, or a test that forks meanwhile would keep them busy.
    programs::command("sh")
        .args(["-ec", r#"cp "$0" "$1"; cat >"$2"; chmod +x "$2""#])
        .args([&installed, &copy, &wrapper])
        .input(script)
        .run(STALL_LIMIT)
        .unwrap();

    let mut memory = File::from(memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap());
    memory.write_all(b"inherited,").unwrap();
    let mut command = programs::command(&wrapper);
    let path = format!("/proc/self/fd/{}", command.inherit(memory));
    let confined = super::qemu(command.arg(path), &wrapper).unwrap();
    let printed = confined.run(STALL_LIMIT).unwrap();
    let key = landlock_version().map_or("key", |_| "");
    assert!(
        printed.starts_with(&format!("inherited,{key}QEMU emulator")),
        "{printed}"
    );
}
