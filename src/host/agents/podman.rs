//! The container runtime: all that Lever asks of rootless podman.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{Jail, Past};
use crate::host::instance::setup::{AS_USER, with_inputs};
use crate::protocol::agents::{AGENT_PATH, Launch, Phase, WORKSPACE};
use crate::protocol::{Bootstrap, Reason};
use crate::util::process::{Cmd, Output};
use crate::util::text::{section, shell_word, shell_words};
use crate::util::{files, text};

pub const LOAD_LIMIT: Duration = Duration::from_secs(3600);
const LIMIT: Duration = Duration::from_secs(300);
const PREFIX: &str = "lever-agent-";
/// Each agent has a directory in both: one on the guest's disk, and one in the run user's tmpfs.
const PLACES: &str = "HOMES=$HOME/agents-v1 TICKETS=$XDG_RUNTIME_DIR/lever";

/// All that makes a container. One that was made from anything else is replaced.
pub struct Container {
    pub image: String,
    pub launch: Launch,
    pub token: Option<String>,
    /// Takes effect only for an agent with no past.
    pub kvm: bool,
    pub broker_port: u16,
}

/// What differs from one start to the next.
pub struct Handover {
    pub bootstrap: Bootstrap,
    /// `None` keeps the last.
    pub task: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Started {
    New,
    /// In a new container, with its home.
    Resumed,
    /// As `Resumed`, in place of a container that ran with another config.
    Replaced,
    AlreadyRunning,
}

pub struct Listed {
    pub agent: String,
    pub phase: Phase,
    pub digest: String,
}

pub struct Loaded {
    pub id: String,
    pub digest: String,
    pub names: Vec<String>,
}

impl Container {
    pub fn digest(&self) -> String {
        let made_from = json!([self.options(), self.launch, self.token, self.broker_port]);
        files::digest(made_from.to_string().as_bytes())[..16].to_owned()
    }

    /// The container's root is the run user, who owns the tree. With no restart policy, nothing starts at boot.
    fn options(&self) -> Vec<String> {
        let fixed = format!(
            "--pull=never --init --network=pasta --user=0:0 --security-opt=no-new-privileges --restart=no \
             --no-healthcheck --image-volume=ignore --systemd=false --stop-timeout=10 --stop-signal=TERM \
             --env=HOME=/home/agent --workdir={WORKSPACE} --entrypoint={AGENT_PATH} --volume=/opt/lever:/opt/lever:ro \
             --volume={AGENT_PATH}:/usr/local/bin/lever-agent:ro \
             --volume=/opt/lever/bin/lever-manager:/usr/local/bin/lever-manager:ro"
        );
        let mounts = self.launch.mounts.iter().map(|mount| {
            format!(
                "--volume=/lever/{}:{}:{}",
                mount.dir,
                mount.at,
                if mount.read_only { "ro" } else { "rw" }
            )
        });
        fixed
            .split(' ')
            .map(str::to_owned)
            .chain(mounts)
            .chain([self.image.clone(), "boot".into()])
            .collect()
    }
}

/// Returns once the agent has checked its mounts, enrolled and started its command. Secrets go on stdin.
pub fn start(
    jail: &Jail,
    container: &Container,
    past: Past,
    handover: &Handover,
) -> Result<Started> {
    let name = &container.launch.agent;
    let dirs = Vec::from_iter(
        container
            .launch
            .mounts
            .iter()
            .map(|mount| mount.dir.as_str()),
    )
    .join("\n");
    let task_bytes = handover
        .task
        .as_ref()
        .map(|task| task.len().to_string())
        .unwrap_or_default();
    let inputs = [
        ("NAME", name.as_str()),
        ("CONTAINER", &format!("{PREFIX}{name}")),
        ("DIGEST", &container.digest()),
        ("PAST", &format!("{past:?}")),
        ("KVM", if container.kvm { "yes" } else { "" }),
        (
            "PINNED",
            if container.launch.mounts.len() > 1 {
                "yes"
            } else {
                ""
            },
        ),
        ("DIRS", &dirs),
        ("TASK_BYTES", &task_bytes),
    ];
    let script = format!(
        "set -- {}\n{}",
        shell_words(container.options()),
        with_inputs(&inputs, include_str!("start.sh"))
    );
    let input = format!(
        "{}\n{}\n{}\n{}",
        serde_json::to_string(&handover.bootstrap)?,
        container.token.as_deref().unwrap_or_default(),
        serde_json::to_string(&container.launch)?,
        handover.task.as_deref().unwrap_or_default()
    );
    let as_root = if container.kvm {
        "[ ! -c /dev/kvm ] || chown lever /dev/kvm\n"
    } else {
        ""
    };
    let call = jail
        .root_shell(&format!("{as_root}{}", in_turn(&script)), false)?
        .input(input);
    let printed = answer(call.output(LIMIT)?).with_context(|| format!("cannot start {name}"))?;
    let wrong_phase = |message: String| Err(Reason::WrongPhase.because(message).into());
    match printed.trim() {
        "new" => Ok(Started::New),
        "resumed" => Ok(Started::Resumed),
        "replaced" => Ok(Started::Replaced),
        "running" => Ok(Started::AlreadyRunning),
        "busy" => wrong_phase(format!(
            "{name} has a task; send it a message, or stop it first"
        )),
        "unknown" => wrong_phase(format!("{name} has never run; start it")),
        other => bail!(
            "the guest answered `{}` to the start of {name}",
            text::clip(other, 80)
        ),
    }
}

pub fn list(jail: &Jail) -> Result<Vec<Listed>> {
    let format = r#"{{.Names}} {{.State}} {{.ExitCode}} {{index .Labels "lever.digest"}}"#;
    // The tickets go with the boot. What ended with the machine has not failed, whatever its exit code.
    let script = format!(
        r#"[ ! -d "$HOMES" ] || all=$(podman ps --all --filter label=lever.digest --format '{format}')
echo "${{all-}}" | while read -r name state code digest; do
    [ -d "$TICKETS/${{name#{PREFIX}}}" ] || code=0
    echo "$name $state $code $digest"
done"#
    );
    // Before its first provisioning a guest has no run user.
    let script = format!(
        "[ -x {AS_USER} ] || {{ echo @@done; exit; }}\n{}",
        as_user(&script)
    );
    Ok(answer(jail.root_shell(&script, false)?.output(LIMIT)?)?
        .lines()
        .filter_map(listed)
        .collect())
}

pub fn pause(jail: &Jail, agent: &str) -> Result<()> {
    change(jail, &format!("podman pause {PREFIX}{agent}"))
}

/// Keeps their homes.
pub fn remove(jail: &Jail, agents: &[&str]) -> Result<()> {
    let script = |agent: &&str| {
        let agent = shell_word(agent);
        format!("podman rm --force --ignore {PREFIX}{agent}\nrm -rf \"$TICKETS\"/{agent}\n")
    };
    change(jail, &String::from_iter(agents.iter().map(script)))
}

pub fn discard_all(jail: &Jail) -> Result<()> {
    let script = "[ ! -d \"$HOMES\" ] || podman rm --force --time 0 --filter label=lever.digest\n\
                  rm -rf \"$HOMES\" \"$TICKETS\" 2>/dev/null || podman unshare rm -rf \"$HOMES\" \"$TICKETS\"";
    change(jail, script)
}

pub fn last_words(jail: &Jail, agent: &str) -> Result<String> {
    let script = format!("podman logs {PREFIX}{agent} 2>/dev/null | sed '1d; s/^/ /'");
    let printed = answer(jail.root_shell(&as_user(&script), false)?.output(LIMIT)?)?;
    Ok(text::tail(&printed, 20))
}

/// The run user's words that run a program in an agent's container, with stdin.
pub fn enter(agent: &str) -> String {
    format!("podman exec --interactive {PREFIX}{agent}")
}

/// `variable` is one more for its environment, as `NAME=VALUE`.
pub fn lever_agent(
    jail: &Jail,
    agent: &str,
    arguments: &[&str],
    terminal: Option<&str>,
    variable: Option<&str>,
) -> Result<Cmd> {
    let tty = terminal
        .map(|term| format!("--tty --env=TERM={}", shell_word(term)))
        .unwrap_or_default();
    let env = variable
        .map(|variable| format!("--env={}", shell_word(variable)))
        .unwrap_or_default();
    let exec = format!(
        "podman exec --interactive --detach-keys= {tty} {env} {PREFIX}{agent} {AGENT_PATH}"
    );
    jail.root_shell(
        &format!("cd / && exec {AS_USER} {exec} {}", shell_words(arguments)),
        terminal.is_some(),
    )
}

pub fn has_image(jail: &Jail, image: &str) -> Result<bool> {
    let script = format!(
        "if podman image exists {}; then echo yes; fi",
        shell_word(image)
    );
    Ok(answer(jail.root_shell(&as_user(&script), false)?.output(LIMIT)?)?.trim() == "yes")
}

pub fn load(jail: &Jail, archive: File) -> Result<Vec<Loaded>> {
    let script = r#"loaded=$(podman load --quiet)
podman image inspect --format '{{.Id}} {{.Digest}}{{range .RepoTags}} {{.}}{{end}}' \
    $(echo "$loaded" | sed -n 's/^Loaded image[^ ]* //p' | tr , ' ')
sync"#;
    let printed = answer(
        jail.root_shell(&in_turn(script), false)?
            .input_file(archive)
            .output(LOAD_LIMIT)?,
    )?;
    let image = |line: &str| {
        let mut words = line.split(' ').map(str::to_owned);
        let id = words
            .next()
            .filter(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        Some(Loaded {
            id,
            digest: words.next()?,
            names: words.collect(),
        })
    };
    let mut images: Vec<_> = printed.lines().filter_map(image).collect();
    images.dedup_by(|a, b| a.id == b.id);
    Ok(images)
}

fn change(jail: &Jail, script: &str) -> Result<()> {
    answer(jail.root_shell(&in_turn(script), false)?.output(LIMIT)?).map(drop)
}

fn as_user(script: &str) -> String {
    format!(
        "cd /\n{AS_USER} sh -ec {}",
        shell_word(&format!("{PLACES}\necho @@answer\n{script}\necho @@done"))
    )
}

/// A guest call outlives a Lever that was killed, so changes also take turns in the guest.
fn in_turn(script: &str) -> String {
    format!(
        "exec 9>/run/lever-agents.lock\nflock 9\n{} 9>&-\nexit $?",
        as_user(script)
    )
}

/// Some backends exit 0 without running anything, so only a complete answer counts.
fn answer(output: Output) -> Result<String> {
    ensure!(
        output.code == 0 && section(&output.stdout, "done").is_some(),
        "{}",
        {
            let said = output.complaint();
            if said.is_empty() {
                format!(
                    "the guest's answer ended early, with exit code {}",
                    output.code
                )
            } else {
                said
            }
        }
    );
    Ok(section(&output.stdout, "answer")
        .unwrap_or_default()
        .to_owned())
}

fn listed(line: &str) -> Option<Listed> {
    let [name, state, code, digest] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let phase = match (state, code.parse::<i32>()) {
        ("running", _) => Phase::Running,
        ("paused", _) => Phase::Suspended,
        (_, Ok(1..)) => Phase::Error,
        _ => Phase::Stopped,
    };
    let agent = name
        .strip_prefix(PREFIX)
        .filter(|agent| !agent.is_empty() && !agent.contains(['/', '.']))?;
    Some(Listed {
        agent: agent.to_owned(),
        phase,
        digest: digest.to_owned(),
    })
}
