//! Reads what Linux reports about a process in `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process(pub i32);

/// The text of a `status` file, for a process or for one of its threads.
pub struct Status(pub String);

/// The result of reading the same thing from several processes.
pub struct Readings<T> {
    pub values: Vec<T>,
    /// The kernel refused to show it for at least one process.
    pub is_partial: bool,
}

/// One line of a `mountinfo` file.
pub struct Mounted<'a> {
    pub device: &'a str,
    pub root: PathBuf,
    pub at: PathBuf,
    pub read_only: bool,
}

impl Process {
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir("/proc").context("cannot read /proc")?;
        let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(pids.map(Self).collect())
    }

    pub fn this() -> Self {
        Self(std::process::id().cast_signed())
    }

    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub fn status(self) -> io::Result<Status> {
        Status::read(self.path("status"))
    }

    /// Linux keeps ids and seccomp filters for each thread, so one thread may differ from the rest.
    pub fn threads(self) -> io::Result<Vec<Status>> {
        let mut threads = Vec::new();
        for entry in fs::read_dir(self.path("task"))? {
            threads.extend(unless_gone(Status::read(entry?.path().join("status")))?);
        }
        Ok(threads)
    }

    /// The number of seccomp filters of the thread that has the fewest.
    pub fn fewest_filters(self) -> Result<u32> {
        let threads = self.threads()?;
        let counts: Result<Vec<_>> = threads.iter().map(Status::seccomp_filters).collect();
        counts?.into_iter().min().context("the process has exited")
    }

    pub fn arguments(self) -> io::Result<Vec<String>> {
        fs::read(self.path("cmdline")).map(split_at_nul)
    }

    /// The `NAME=value` entries that the process was started with.
    pub fn environment(self) -> io::Result<Vec<String>> {
        self.as_owner(|| fs::read(self.path("environ")).map(split_at_nul))
    }

    /// The descriptor of each socket that the process has open, by the socket's inode.
    pub fn sockets(self) -> io::Result<BTreeMap<u64, u32>> {
        self.as_owner(|| {
            let mut sockets = BTreeMap::new();
            for entry in fs::read_dir(self.path("fd"))? {
                let entry = entry?;
                let target = unless_gone(entry.path().read_link())?.unwrap_or_default();
                let inode = target
                    .to_str()
                    .and_then(|target| target.strip_prefix("socket:[")?.strip_suffix(']'))
                    .and_then(|inode| inode.parse::<u64>().ok());
                let descriptor = entry.file_name().to_string_lossy().parse::<u32>().ok();
                sockets.extend(inode.zip(descriptor));
            }
            Ok(sockets)
        })
    }

    /// Root without `CAP_SYS_PTRACE`, as in many containers, cannot inspect another user's process.
    /// That user can, so a refused `read` is repeated in a thread with the user's file system ids.
    #[cfg(target_os = "linux")]
    fn as_owner<T: Send>(self, read: impl Fn() -> io::Result<T> + Sync) -> io::Result<T> {
        use nix::unistd::{geteuid, setfsgid, setfsuid};
        match read() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied && geteuid().is_root() => {}
            result => return result,
        }
        let status = self.status()?;
        let first_id = |field| status.numbers(field).ok()?.first().copied();
        let (uid, gid) = first_id("Uid")
            .zip(first_id("Gid"))
            .ok_or(ErrorKind::InvalidData)?;
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| {
                setfsgid(gid.into());
                setfsuid(uid.into());
                read()
            });
            reader.join().expect("reading /proc does not panic")
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn as_owner<T>(self, read: impl Fn() -> io::Result<T>) -> io::Result<T> {
        read()
    }
}

impl Status {
    fn read(path: PathBuf) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
    }

    pub fn field(&self, name: &str) -> Result<&str> {
        let mut lines = self.0.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value
            .map(str::trim)
            .with_context(|| format!("this kernel does not report `{name}` in /proc"))
    }

    /// Before Linux 5.9 the kernel says only whether a thread has any filter.
    pub fn seccomp_filters(&self) -> Result<u32> {
        match self.field("Seccomp_filters") {
            Ok(count) => Ok(count.parse()?),
            Err(_) => Ok((self.field("Seccomp")? == "2").into()),
        }
    }

    pub fn numbers(&self, name: &str) -> Result<Vec<u32>> {
        let words = self.field(name)?.split_whitespace();
        words
            .map(|word| {
                word.parse()
                    .with_context(|| format!("cannot read `{name}`"))
            })
            .collect()
    }
}

/// Leaves out each process that has exited meanwhile, but fails if all of them have.
pub fn read_each<T>(
    processes: &[Process],
    read: impl Fn(Process) -> io::Result<T>,
) -> Result<Readings<T>> {
    let (mut values, mut is_partial) = (Vec::new(), false);
    for &process in processes {
        match unless_gone(read(process)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => is_partial = true,
            value => values.extend(value.context("cannot read /proc")?),
        }
    }
    ensure!(is_partial || !values.is_empty(), "the process has exited");
    Ok(Readings { values, is_partial })
}

pub fn mounts<'a>(mountinfo: &'a str) -> Vec<Mounted<'a>> {
    let path = |text: &str| PathBuf::from(text.replace("\\040", " ").replace("\\043", "#"));
    let mounted = |line: &'a str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, _, device, root, at, options, ..] => Some(Mounted {
            device,
            root: path(root),
            at: path(at),
            read_only: options.starts_with("ro"),
        }),
        _ => None,
    };
    mountinfo.lines().filter_map(mounted).collect()
}

fn unless_gone<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        read => read.map(Some),
    }
}

fn split_at_nul(bytes: Vec<u8>) -> Vec<String> {
    let text = String::from_utf8_lossy(&bytes);
    text.split_terminator('\0').map(str::to_owned).collect()
}
