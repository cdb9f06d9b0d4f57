//! Collects the details for a bug report into one text file, without secrets.
//!
//! The bundle holds only the sections listed in [`collect`]. It leaves out the config's text, the
//! broker's log, the audit log and the environment, because a user's tools can put secrets there.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use super::checks::{Check, Status};
use crate::config::{BackendKind, UncheckedConfig};
use crate::host::backend::{Machine, cache};
use crate::host::{backend, programs};
use crate::measure::redact;
use crate::report::{Format, Style, history};
use crate::results::address_kind;
use crate::util::process::STALL_LIMIT;
use crate::util::{files, text};
use crate::{config, report};

const LOG_BYTES: u64 = 32 << 10;
const LAST_ERROR: &str = "last-error.txt";

/// Describes a Linux or macOS host. A command that does not apply to the host prints nothing.
const HOST_SCRIPT: &str = "exec 2>/dev/null
uname -srm; id -u; sw_vers; grep PRETTY_NAME /etc/os-release; systemd-detect-virt
getconf _NPROCESSORS_ONLN; grep -m1 'model name' /proc/cpuinfo; grep MemTotal /proc/meminfo; cat /proc/loadavg
sysctl machdep.cpu.brand_string hw.memsize kern.hv_support
sysctl user.max_user_namespaces kernel.apparmor_restrict_unprivileged_userns kernel.unprivileged_userns_clone
stat -c '%n %A %G' /dev/kvm; echo open files: $(ulimit -n)
ssh -V 2>&1; mmdebstrap --version; apt-get --version | head -n 1";

/// Saves the error of a run that ended without a result. The lab's files are deleted before the
/// user can ask for a bundle, so this is the only evidence left.
pub fn save_last_error(command: &str, error: &anyhow::Error) {
    let text = format!("{}\n{command}\n{error:#}\n", jiff::Timestamp::now());
    let _ = crate::util::dirs::data_dir().and_then(|dir| {
        files::private_dir(&dir)?;
        files::write_synced(
            &dir.join(LAST_ERROR),
            redact::secrets(&text, &[]).as_bytes(),
        )
    });
}

pub fn collect(path: Option<&Path>, checks: &[Check]) -> String {
    let config = config::load_for_control(path).ok();
    let mut sections = vec![
        (
            "Lever",
            Ok(format!(
                "{}, at {}",
                env!("CARGO_PKG_VERSION"),
                jiff::Timestamp::now()
            )),
        ),
        ("Host", host()),
        ("Kinds of address", addresses()),
        (
            "Checks",
            Ok(String::from_iter(checks.iter().map(check_line))),
        ),
        (
            "Backends",
            Ok(String::from_iter(
                BackendKind::value_variants().iter().map(backend_line),
            )),
        ),
        (
            "Cache",
            cache::list().and_then(|entries| Ok(serde_json::to_string_pretty(&entries)?)),
        ),
        (
            "Last error",
            crate::util::dirs::data_dir().and_then(|dir| log_tail(dir.join(LAST_ERROR))),
        ),
        ("Latest results", results()),
    ];
    if let Some(config) = &config {
        sections.extend([
            ("Instance", Ok(config_summary(config))),
            ("Guest console", console(config)),
            (
                "QEMU's log",
                log_tail(config.state_dir().join("vm/qemu.log")),
            ),
        ]);
    }
    let text = String::from_iter(sections.into_iter().map(|(title, body)| {
        let body = body.unwrap_or_else(|error| format!("not available: {error:#}"));
        format!("## {title}\n\n{}\n\n", body.trim())
    }));

    let files = config
        .iter()
        .flat_map(|config| [&config.broker.api_key_file, &config.manager.credential_file]);
    let credentials = String::from_iter(
        files
            .flatten()
            .filter_map(|file| Some(log_tail(file.clone()).ok()? + "\n")),
    );
    let text = redact::secrets(&text, &Vec::from_iter(credentials.split_whitespace()));
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    text::lines(&home.iter().fold(text, |text, home| {
        text.replace(&format!("{}/", home.display()), "~/")
    }))
}

fn host() -> Result<String> {
    Ok(programs::command("sh")
        .args(["-c", HOST_SCRIPT])
        .output(STALL_LIMIT)?
        .stdout)
}

fn addresses() -> Result<String> {
    let kind = |own: &crate::host::network::addresses::HostAddress| {
        let family = crate::policy::Family::of(own.addr());
        format!(
            "{family} {} /{}\n",
            address_kind::of(own.addr()),
            own.prefix_len()
        )
    };
    Ok(crate::host::network::addresses::host_addresses()?
        .iter()
        .map(kind)
        .collect())
}

/// Formats one check. A config error is left out, because it quotes the config's text.
fn check_line(
    Check {
        name,
        status,
        detail,
    }: &Check,
) -> String {
    let may_quote_config = *name == "config" && *status != Status::Ok;
    format!(
        "{status} {name}: {}\n",
        if may_quote_config {
            "see `lever config check`"
        } else {
            detail
        }
    )
}

fn backend_line(&kind: &BackendKind) -> String {
    format!(
        "{kind}: {}\n",
        backend::installed_version(kind).unwrap_or_else(|error| format!("{error:#}"))
    )
}

fn results() -> Result<String> {
    let mut reports = String::new();
    for kind in BackendKind::value_variants() {
        let runs = history::latest(&kind.to_string())?;
        reports.extend(
            runs.iter()
                .map(|run| report::render(run, Format::Table, Style::PLAIN) + "\n"),
        );
    }
    Ok(if reports.is_empty() {
        "none".to_owned()
    } else {
        reports
    })
}

fn config_summary(config: &UncheckedConfig) -> String {
    let UncheckedConfig {
        backend,
        egress,
        resources,
        workers,
        broker,
        ..
    } = config;
    let (workers, tools) = (workers.len(), broker.tools.len());
    format!(
        "{backend}, {egress}, {}, {workers} workers, {tools} tools\n{resources:?}",
        broker.llm_auth
    )
}

fn console(config: &UncheckedConfig) -> Result<String> {
    let console = backend::open(config.backend, Machine::new(config, Default::default()))?
        .profile()
        .console;
    console.map_or(Ok("this backend has no console log".to_owned()), log_tail)
}

/// Reads the end of a file. A partial first line is dropped, because redaction would not recognise
/// half of a secret.
fn log_tail(path: PathBuf) -> Result<String> {
    let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    let start = file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(LOG_BYTES),
    ))?;
    file.take(LOG_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes)
        .split_inclusive('\n')
        .skip(usize::from(start > 0))
        .collect())
}
