//! Requests about agents' containers and images. The helper carries them out as the run user.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{GuestText, TREE_MOUNT, requests};
use crate::protocol::Bootstrap;
use crate::protocol::agents::{AGENT_PATH, Launch, Phase, WORKSPACE};
use crate::protocol::mirrors::Mirrors;
use crate::util::crypto;

requests!(ContainerRequest in Containers {
    StartAgent => StartResult,
    ListAgents => Vec<ListedAgent>,
    PauseAgent => (),
    RemoveAgent => (),
    DiscardAgents => (),
    ReadLog => Vec<GuestText>,
    HasImage => bool,
    LoadImages => Vec<LoadedImage>,
});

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
}

/// Everything that a container is made from. A container made from another spec is replaced.
#[derive(Serialize, Deserialize)]
pub struct ContainerSpec {
    pub image: String,
    pub launch: Launch,
    pub oauth_token: Option<String>,
    /// Gives the container `/dev/kvm`. This takes effect only for an agent with a new home.
    pub kvm: bool,
    pub broker_port: u16,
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
        arguments.extend([self.image.clone(), "boot".to_owned()]);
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
