//! Requests about agents' containers and images. The helper carries them out as the run user.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{GuestText, TREE_MOUNT, requests};
use crate::protocol::Bootstrap;
use crate::protocol::agents::{AGENT_PATH, Launch, Phase, UserSettings, WORKSPACE};
use crate::protocol::mirrors::Mirrors;
use crate::util::crypto;

requests!(ContainerRequest in Containers {
    StartAgent => StartResult,
    ListAgents => Vec<ListedAgent>,
    PauseAgent => (),
    RemoveAgent => (),
    DiscardAgents => (),
    ReadLog => Vec<GuestText>,
    ReadOutput => Vec<GuestText>,
    HasReadyImage => bool,
    UnpackReadyImage => (),
    HasImage => bool,
    LoadImages => Vec<LoadedImage>,
});

/// Where the guest mounts the ready image, if that is attached as a disk.
pub const ATTACHED_IMAGE: &str = "/run/lever-image";
/// The variables that the ready image would declare, if it were an OCI image.
const READY_IMAGE_ENV: [&str; 7] = [
    "PATH=/home/agent/.local/bin:/home/agent/.cargo/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
    "LANG=C.UTF-8",
    "SHELL=/bin/bash",
    "USER=root",
    "EDITOR=nano",
    "NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt",
    "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt",
];

/// Where the root filesystem of an agent with the ready image is mounted, in podman's namespace.
pub fn root_mount(agent: &str) -> String {
    format!("/home/lever/roots-v1/{agent}")
}

pub fn container_name(agent: &str) -> String {
    format!("lever-agent-{agent}")
}

/// Answers once the agent has checked its mounts, enrolled and started its command.
#[derive(Serialize, Deserialize)]
pub struct StartAgent {
    pub container: Box<ContainerSpec>,
    pub home: HomePolicy,
    pub bootstrap: Bootstrap,
    /// `None` keeps the agent's last task.
    pub task: Option<String>,
    /// Not part of the spec, so that allowing a preset restarts no agent.
    pub mirrors: Mirrors,
    pub user: Box<UserSettings>,
    /// The agent's command starts when a terminal attaches, and the container outlives it.
    pub waits_for_terminal: bool,
}

/// Everything that a container is made from. A container made from another spec is replaced.
#[derive(Serialize, Deserialize)]
pub struct ContainerSpec {
    pub image: Image,
    pub limits: Limits,
    pub launch: Launch,
    pub oauth_token: Option<String>,
    /// Gives the container `/dev/kvm`. This takes effect only for an agent with a new home.
    pub kvm: bool,
    pub broker_port: u16,
}

#[derive(Serialize, Deserialize)]
pub enum Image {
    /// A name or id in podman's store.
    Loaded(String),
    /// The ready image with this id. It is at [`ATTACHED_IMAGE`], or else it has been unpacked.
    Ready { id: String, is_attached: bool },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub memory_mib: Option<u64>,
    pub millicpus: Option<u32>,
}

impl ContainerSpec {
    /// Stored in a label of the container. A change here replaces every running agent on upgrade.
    pub fn digest(&self) -> String {
        let options = self.podman_arguments();
        let made_from = json!([options, self.launch, self.oauth_token, self.broker_port]);
        crypto::digest(made_from.to_string().as_bytes())[..16].to_owned()
    }

    /// The end of `podman run`'s arguments. The container's root is the run user, who owns the
    /// tree. There is no restart policy, so no agent starts at boot, before the firewall.
    pub fn podman_arguments(&self) -> Vec<String> {
        let fixed = format!(
            "--pull=never --init --network=pasta --user=0:0 --security-opt=no-new-privileges \
             --restart=no --no-healthcheck --image-volume=ignore --systemd=false --stop-timeout=10 \
             --stop-signal=TERM --env=HOME=/home/agent --workdir={WORKSPACE} \
             --entrypoint={AGENT_PATH} --volume=/opt/lever:/opt/lever:ro \
             --volume={AGENT_PATH}:/usr/local/bin/lever-agent:ro \
             --volume=/opt/lever/bin/lever-manager:/usr/local/bin/lever-manager:ro"
        );
        let mut arguments = Vec::from_iter(fixed.split(' ').map(str::to_owned));
        for mount in &self.launch.mounts {
            let access = if mount.read_only { "ro" } else { "rw" };
            let (dir, at) = (&mount.dir, &mount.at);
            arguments.push(format!("--volume={TREE_MOUNT}/{dir}:{at}:{access}"));
        }
        let Limits {
            memory_mib,
            millicpus,
        } = self.limits;
        arguments.extend(memory_mib.map(|mib| format!("--memory={mib}m")));
        arguments.extend(millicpus.map(|share| format!("--cpus={}", f64::from(share) / 1000.0)));
        match &self.image {
            Image::Loaded(name) => arguments.push(name.clone()),
            Image::Ready { id, .. } => {
                arguments.extend(READY_IMAGE_ENV.map(|variable| format!("--env={variable}")));
                // Browsers and test runners need more shared memory than podman's 64 MiB.
                arguments.extend([
                    "--shm-size=1g".to_owned(),
                    format!("--label=lever.image={id}"),
                ]);
                arguments.extend(["--rootfs".to_owned(), root_mount(&self.launch.agent)]);
            }
        }
        arguments.push("boot".to_owned());
        arguments
    }
}

/// What a start does with the agent's existing home and container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HomePolicy {
    /// Keep the home. Leave a container alone if it runs with the same spec.
    Keep,
    /// As `Keep`, but refuse if the agent has no home.
    Require,
    /// End the container, and remove the home.
    Discard,
    /// As `Discard`, but refuse if the container is running or suspended.
    DiscardIfEnded,
}

#[derive(Serialize, Deserialize)]
pub enum StartResult {
    Started(Started),
    /// Refused under [`HomePolicy::DiscardIfEnded`].
    Busy,
    /// Refused under [`HomePolicy::Require`].
    NeverRan,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Started {
    New,
    /// A new container has the agent's existing home.
    Resumed,
    /// As `Resumed`, and it replaced a container that was running with another config.
    Replaced,
    AlreadyRunning,
}

#[derive(Serialize, Deserialize)]
pub struct ListAgents;

#[derive(Serialize, Deserialize)]
pub struct ListedAgent {
    pub name: GuestText,
    pub phase: Phase,
    /// The [`ContainerSpec::digest`] that the container was made with.
    pub digest: GuestText,
}

#[derive(Serialize, Deserialize)]
pub struct PauseAgent(pub String);

/// Removes the agent's container, and keeps its home.
#[derive(Serialize, Deserialize)]
pub struct RemoveAgent(pub String);

/// Removes every agent's container and home.
#[derive(Serialize, Deserialize)]
pub struct DiscardAgents;

/// Answers with the last lines that the agent's command printed.
#[derive(Serialize, Deserialize)]
pub struct ReadLog(pub String);

/// Answers with the agent's latest output, whether or not its command still runs.
#[derive(Serialize, Deserialize)]
pub struct ReadOutput {
    pub agent: String,
    pub lines: usize,
}

/// Whether the ready image with this id has been unpacked.
#[derive(Serialize, Deserialize)]
pub struct HasReadyImage(pub String);

/// Unpacks the archive on the helper's stdin as the ready image with this id.
#[derive(Serialize, Deserialize)]
pub struct UnpackReadyImage(pub String);

#[derive(Serialize, Deserialize)]
pub struct HasImage(pub String);

/// Loads the archive on the helper's stdin.
#[derive(Serialize, Deserialize)]
pub struct LoadImages;

#[derive(Serialize, Deserialize)]
pub struct LoadedImage {
    pub id: ImageId,
    /// The digest of its manifest.
    pub digest: GuestText,
    pub names: Vec<GuestText>,
}

/// 64 hex digits. The host stores an id and passes it back to podman as an argument.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ImageId(String);

impl TryFrom<String> for ImageId {
    type Error = &'static str;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        let is_valid = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_valid.then_some(Self(id)).ok_or("not an image id")
    }
}

impl ImageId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}
