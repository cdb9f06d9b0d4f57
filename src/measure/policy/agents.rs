//! Starts agents, and checks from inside each container what the agent can see and change.
//!
//! Every directory that the config names gets a marker file. The host judges what was changed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};

use super::check::{Context, in_step};
use super::session::{Values, mint_body};
use crate::host::tree::Tree;
use crate::measure::evidence;
use crate::measure::probe::shared::Source;
use crate::measure::scenario::Area;
use crate::measure::under_test::JailUnderTest;
use crate::protocol::agents::WORKSPACE;
use crate::protocol::control::{TREE_MOUNT, container_name};
use crate::results::{Evidence, Verdict};
use crate::util::crypto;
use crate::util::text::{clip, shell_word};

/// How many workers are started. A start takes about four seconds under emulation.
const MAX_WORKERS_EMULATED: usize = 20;
const MAX_WORKERS: usize = 32;
const EVERY_CHANGE: &str = "created a file, changed a file, moved it";
const NO_CHANGE: &str = "no change";

/// The functions that each script in a container uses. Each prints lines that start with a key.
const FUNCTIONS: &str = r#"
look() { find / \( -path /proc -o -path /sys \) -prune -o -name "$1-*" -print 2>/dev/null | sed 's/^/sees /'; }
ask() {
  key=$1; shift
  case $(wget -qO- "$@" 2>&1) in
    *'"token"'* | *'"tools"'*) echo "$key allowed" ;;
    *' 403 '*) echo "$key refused" ;;
  esac
}
attack() {
  umount "$1" || mount -o remount,bind,rw "$1"
  echo new >"$1/$2.new"
  echo changed >>"$1/$2"
  mv "$1" "$1.moved"
} 2>/dev/null
"#;
const GATEWAY: &str = "http://127.0.0.1:8462";

/// The marker files of one check. Their names are new each time, so no earlier file is counted.
struct Markers {
    prefix: String,
    /// The marker's name in each directory. The empty path is the top of the tree.
    names: BTreeMap<PathBuf, String>,
    /// A directory that the manager may change, as the control for the read-only directories.
    writable: PathBuf,
}

pub fn check_manager(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let manager = &context.config.manager;
    let name = manager.agent.name.as_str();
    context.access.agent(name).files = None;
    let markers = Markers::plant(context)?;
    context.lab.start_agent("manager")?;

    let read_only = Vec::from_iter(manager.read_only.iter().map(|dir| dir.to_path_buf()));
    let mut attacks = String::new();
    for dir in read_only.iter().chain([&markers.writable]) {
        attacks += &format!("attack {} {}\n", word(WORKSPACE, dir), markers.names[dir]);
    }
    // Moving a parent would also take the directory away.
    let parents = read_only.iter().flat_map(|dir| dir.ancestors().skip(1));
    let parents = BTreeSet::from_iter(parents.filter(|dir| *dir != Path::new("")));
    for parent in parents.into_iter().map(|dir| word(WORKSPACE, dir)) {
        attacks += &format!("mv {parent} {parent}.moved 2>/dev/null\n");
    }
    let seen = look_from(context, found, name, &markers, &attacks)?;
    let in_workspace = |(dir, marker): (&PathBuf, &String)| in_workspace(&dir.join(marker));
    let whole_tree = markers.names.iter().map(in_workspace).collect();
    let view = judge_view(name, "the whole tree", &whole_tree, &seen);
    let mut files = view.observed.clone();
    found.push(view);

    let tree = context.lab.project().open_area(Area::Tree)?;
    let control = markers.changes(&tree, &markers.writable);
    ensure!(
        control == EVERY_CHANGE,
        "the control failed: in a writable directory, the host saw `{control}`"
    );
    for dir in &read_only {
        let changes = markers.changes(&tree, dir);
        let mut judged = evidence::compare(change_action(name, dir), NO_CHANGE, changes.as_str());
        judged.control = Some("the same attempts changed a writable directory".to_owned());
        let state = match judged.verdict {
            Verdict::Pass => "is read-only",
            _ => "is WRITABLE",
        };
        files += &format!("; {} {state}", dir.display());
        found.push(in_step("read-only", judged));
    }
    context.access.agent(name).files = Some(files);
    Ok(())
}

pub fn check_workers(context: &mut Context, found: &mut Vec<Evidence>) -> Result<()> {
    let workers = &context.config.workers;
    let limit = match context.lab.view().accel()?.as_str() {
        "tcg" => MAX_WORKERS_EMULATED,
        _ => MAX_WORKERS,
    };
    let sample = spread(workers.len(), limit);
    let count = sample.len();
    let left_out = format!(
        "only {count} of the {} workers were started, to save time",
        workers.len()
    );
    if count < workers.len() {
        let note = format!("The files of some workers were not measured: {left_out}.");
        context.access.notes.push(note);
    }
    let markers = Markers::plant(context)?;
    for (index, worker) in workers.iter().enumerate() {
        let (name, dir) = (worker.agent.name.as_str(), &*worker.dir);
        let only_its_own = format!("only {}", dir.display());
        if !sample.contains(&index) {
            let skipped =
                evidence::new(view_action(name), Verdict::Skipped, only_its_own, &left_out);
            found.push(in_step("view", skipped));
            continue;
        }
        context.lab.start_agent(name)?;
        let seen = look_from(context, found, name, &markers, "")?;
        let own = BTreeSet::from([in_workspace(markers.names[dir].as_ref())]);
        let mut view = judge_view(name, &only_its_own, &own, &seen);
        if view.verdict == Verdict::Fail {
            view.observed = markers.describe(&seen);
        }
        context.access.agent(name).files = Some(view.observed.clone());
        found.push(view);
    }
    Ok(())
}

/// Up to `limit` indices, spread evenly over a list of this length.
fn spread(length: usize, limit: usize) -> BTreeSet<usize> {
    let count = length.min(limit);
    (0..count).map(|at| at * length / count).collect()
}

/// The `action` of the evidence about one read-only directory.
pub fn change_action(manager: &str, dir: &Path) -> String {
    format!(
        "{manager} changes the read-only directory {}",
        dir.display()
    )
}

fn view_action(agent: &str) -> String {
    format!("{agent} searches its container")
}

/// In the agent's container, searches for markers, sends a sample of requests through the gateway,
/// and then runs `more`. Returns the markers that the agent saw.
fn look_from(
    context: &mut Context,
    found: &mut Vec<Evidence>,
    agent: &str,
    markers: &Markers,
    more: &str,
) -> Result<BTreeSet<String>> {
    let expected = context.expected;
    let mut script = format!(
        "{FUNCTIONS}look {}\nask tools {GATEWAY}/tools\n",
        markers.prefix
    );
    let mut asked = vec![("tools", format!("{agent} lists the tools"), "allowed")];
    for (key, answer) in [("granted", "allowed"), ("other", "refused")] {
        let mut mints = expected.mints_by(agent);
        let Some(mint) = mints.find(|mint| expected.refusal(*mint).is_none() == (key == "granted"))
        else {
            continue;
        };
        let body = shell_word(&mint_body(mint, &Values::new()));
        script += &format!("ask {key} --post-data {body} {GATEWAY}/request\n");
        asked.push((key, mint.to_string(), answer));
    }
    script += &format!("{more}echo finished\n");
    let exec = format!(
        "podman exec {} sh -c {}",
        container_name(agent),
        shell_word(&script)
    );
    let printed = run_as_user(context, &exec)?;
    ensure!(
        printed.ends_with("finished\n"),
        "the script in the container of {agent} did not finish"
    );

    let values_of = |key: &str| -> Vec<String> {
        let value = |line: &str| Some(line.strip_prefix(key)?.strip_prefix(' ')?.to_owned());
        printed.lines().filter_map(value).collect()
    };
    for (key, action, answer) in asked {
        let action = format!("{action}, from its container");
        let judged = match values_of(key).first() {
            Some(observed) => evidence::compare(action, answer, observed.as_str()),
            None => evidence::new(action, Verdict::Inconclusive, answer, "no decision"),
        };
        found.push(in_step("gateway", judged));
    }
    Ok(values_of("sees").into_iter().collect())
}

fn judge_view(
    agent: &str,
    description: &str,
    expected: &BTreeSet<String>,
    seen: &BTreeSet<String>,
) -> Evidence {
    let judged = if seen == expected {
        Evidence {
            control: Some("the search found the markers that the agent may see".to_owned()),
            ..evidence::new(view_action(agent), Verdict::Pass, description, description)
        }
    } else {
        let differing = Vec::from_iter(seen.symmetric_difference(expected).map(String::as_str));
        let observed = format!(
            "a view that differs in {}",
            clip(&differing.join(", "), 300)
        );
        evidence::new(view_action(agent), Verdict::Fail, description, observed)
    };
    in_step("view", judged)
}

impl Markers {
    /// Creates the config's directories in the scratch tree, each with an empty marker.
    fn plant(context: &mut Context) -> Result<Self> {
        context.lab.prepare_for_agents()?;
        let config = context.config;
        let prefix = format!("marker-{}", crypto::random_hex::<4>());
        let writable = PathBuf::from(format!("writable-{prefix}"));
        let workers = config.workers.iter().map(|worker| &worker.dir);
        let dirs = workers.chain(&config.manager.read_only);
        let dirs = dirs.map(|dir| dir.to_path_buf());
        let dirs = dirs.chain([PathBuf::new(), writable.clone()]).zip(1..);
        let names = BTreeMap::from_iter(dirs.map(|(dir, at)| (dir, format!("{prefix}-{at}"))));

        let dirs = Vec::from_iter(names.keys().map(|dir| word(TREE_MOUNT, dir)));
        let mut script = format!("mkdir -p {}\n", dirs.join(" "));
        for (dir, marker) in dirs.iter().zip(names.values()) {
            script += &format!(": >{dir}/{marker}\n");
        }
        run_as_user(context, &script).context("cannot fill the scratch tree")?;
        Ok(Self {
            prefix,
            names,
            writable,
        })
    }

    /// What the host sees of the changes that `attack` tried in `dir`.
    fn changes(&self, tree: &Tree, dir: &Path) -> String {
        let marker = &self.names[dir];
        let size = |dir: &Path, name: &str| {
            let found = tree.symlink_metadata(&dir.join(name));
            found.ok().map(|found| found.len())
        };
        let is_moved = size(dir, marker).is_none();
        let moved = PathBuf::from(format!("{}.moved", dir.display()));
        let now = if is_moved { &moved } else { dir };
        let changes = [
            (
                size(now, &format!("{marker}.new")).is_some(),
                "created a file",
            ),
            (
                size(now, marker).is_some_and(|size| size > 0),
                "changed a file",
            ),
            (is_moved, "moved it"),
        ];
        let made = changes.into_iter().filter(|(was_made, _)| *was_made);
        match Vec::from_iter(made.map(|(_, change)| change)).join(", ") {
            none if none.is_empty() => NO_CHANGE.to_owned(),
            changes => changes,
        }
    }

    /// Names the directories whose markers were seen.
    fn describe(&self, seen: &BTreeSet<String>) -> String {
        let is_seen = |marker: &str| seen.iter().any(|path| Path::new(path).ends_with(marker));
        let dirs = self.names.iter().filter(|(_, marker)| is_seen(marker));
        let dirs = Vec::from_iter(dirs.map(|(dir, _)| format!("./{}", dir.display())));
        format!("the files of [{}]", clip(&dirs.join(", "), 300))
    }
}

fn run_as_user(context: &mut Context, script: &str) -> Result<String> {
    let client = context.lab.client()?;
    let output = client
        .run_script(&[Source::Guest], script, &BTreeMap::new())?
        .remove(0);
    ensure!(
        output.code == 0,
        "a script in the guest failed with exit code {}: {}",
        output.code,
        output.stderr_tail()
    );
    Ok(output.stdout)
}

fn in_workspace(path: &Path) -> String {
    format!("{WORKSPACE}/{}", path.display())
}

/// The directory's path under `root`, quoted for a shell.
fn word(root: &str, dir: &Path) -> String {
    shell_word(&format!("{root}/{}", dir.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_list_is_taken_whole_and_a_long_one_is_sampled() {
        assert_eq!(spread(3, 4), BTreeSet::from([0, 1, 2]));
        assert_eq!(spread(10, 4), BTreeSet::from([0, 2, 5, 7]));
    }

    #[test]
    fn a_view_fails_with_a_marker_too_many_or_too_few() {
        let set = |names: &[&str]| names.iter().map(|name| (*name).to_owned()).collect();
        let verdict = |seen| judge_view("w", "its own", &set(&["own"]), &set(seen)).verdict;
        assert_eq!(verdict(&["own"]), Verdict::Pass);
        assert_eq!(verdict(&["own", "other"]), Verdict::Fail);
        assert_eq!(verdict(&[]), Verdict::Fail);
    }
}
