//! What a report shows, whatever its format.

use std::collections::{BTreeMap, BTreeSet};

use super::standing;
use super::standing::Standing;
use super::style::Tone;
use crate::policy::Posture;
use crate::results::{Attacker, BackendAlone, Entry, Guarantee, Mode, NotRun, Run};
use crate::util::exit::Exit;

pub const POSTURES: [Posture; 2] = [Posture::Open, Posture::Closed];

pub struct Grid<'a> {
    pub title: String,
    /// Where and when it was measured.
    pub about: Vec<String>,
    pub warnings: Vec<String>,
    /// What the rows are.
    pub corner: &'static str,
    /// The lines of each column's heading.
    pub headings: Vec<Vec<String>>,
    pub rows: Vec<Row<'a>>,
    /// The runs behind the cells, by name. A backend that nothing measured has none.
    pub sources: Vec<(String, Option<&'a Run>)>,
    /// Only the report of a single run has one.
    pub outcome: Option<Outcome>,
}

pub struct Row<'a> {
    pub name: String,
    /// The promise, or in a self-test the sabotage.
    pub detail: String,
    pub attacker: Option<Attacker>,
    pub cells: Vec<Cell<'a>>,
}

pub struct Cell<'a> {
    /// One for the whole cell, or one for each posture where they differ.
    pub parts: Vec<Part>,
    pub entries: Vec<&'a Entry>,
    pub not_run: Vec<&'a NotRun>,
    pub self_test: bool,
}

#[derive(Clone, Copy)]
pub struct Part {
    pub posture: Option<Posture>,
    pub standing: Standing,
    pub partly_run: bool,
}

pub struct Outcome {
    pub tone: Tone,
    pub word: &'static str,
    pub tally: String,
    /// The command that runs what this run left out.
    pub rest: Option<String>,
    /// What the run found out about the backend's own routing to other devices.
    pub routing: Option<String>,
}

impl<'a> Grid<'a> {
    pub fn of_run(run: &'a Run) -> Self {
        let seen = run
            .results
            .iter()
            .map(|entry| entry.posture)
            .chain(run.not_run.iter().map(|left| left.posture));
        let seen: BTreeSet<_> = seen.collect();
        // A live jail has one posture. Elsewhere, a posture that was left out must show as such.
        let live = run.mode == Mode::Verify && !seen.is_empty();
        let postures: Vec<_> = POSTURES
            .into_iter()
            .filter(|posture| !live || seen.contains(posture))
            .collect();
        let self_test = run.is_self_test();
        let guarantee_row = |guarantee| {
            let cells = postures
                .iter()
                .map(|&posture| Cell::of_guarantee(Some(run), guarantee, &[posture]));
            Row::of_guarantee(guarantee, cells.collect())
        };
        let stand_in =
            "The backend was a stand-in made for tests. This run measures no real backend.";
        Self {
            title: standing::name(run),
            about: vec![format!(
                "{}, {}",
                run.started_at.strftime("%Y-%m-%d %H:%M UTC"),
                setting(run)
            )],
            warnings: run
                .subject
                .stand_in
                .then(|| stand_in.to_owned())
                .into_iter()
                .collect(),
            corner: if self_test { "scenario" } else { "guarantee" },
            headings: postures
                .iter()
                .map(|posture| vec![posture.to_string()])
                .collect(),
            rows: if self_test {
                sabotage_rows(run)
            } else {
                Guarantee::ALL.map(guarantee_row).into()
            },
            sources: vec![(standing::name(run), Some(run))],
            outcome: Some(Outcome::of(run)),
        }
    }

    /// The heading of [`Row::aside`].
    pub fn aside(&self) -> &'static str {
        if self.rows.iter().any(|row| row.attacker.is_some()) {
            "holds against"
        } else {
            "sabotage"
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = (&str, &'a Run)> {
        self.sources
            .iter()
            .filter_map(|(name, run)| Some((name.as_str(), (*run)?)))
    }
}

impl<'a> Row<'a> {
    pub fn of_guarantee(guarantee: Guarantee, cells: Vec<Cell<'a>>) -> Self {
        let attacker = Some(guarantee.attacker());
        Self {
            name: guarantee.to_string(),
            detail: guarantee.promise().to_owned(),
            attacker,
            cells,
        }
    }

    /// What stands between the name and the cells.
    pub fn aside(&self) -> String {
        self.attacker
            .map_or_else(|| self.detail.clone(), |attacker| attacker.to_string())
    }
}

impl<'a> Cell<'a> {
    pub fn of_guarantee(run: Option<&'a Run>, guarantee: Guarantee, postures: &[Posture]) -> Self {
        let here = |found, posture| found == guarantee && postures.contains(&posture);
        let entries = run
            .iter()
            .flat_map(|run| &run.results)
            .filter(|entry| here(entry.guarantee, entry.posture));
        let not_run = run
            .iter()
            .flat_map(|run| &run.not_run)
            .filter(|left| here(left.guarantee, left.posture));
        let self_test = run.is_some_and(Run::is_self_test);
        let mut cell = Self {
            parts: Vec::new(),
            entries: entries.collect(),
            not_run: not_run.collect(),
            self_test,
        };
        let mut parts: Vec<_> = postures.iter().map(|&posture| cell.part(posture)).collect();
        parts.retain(|part| {
            part.standing != Standing::NotMeasured
                || part.posture.is_some_and(|at| guarantee.is_promised_in(at))
        });
        cell.parts = match parts.first() {
            None => vec![Part {
                posture: None,
                standing: Standing::NotApplicable,
                partly_run: false,
            }],
            Some(first) if parts.iter().all(|part| part.says() == first.says()) => {
                vec![Part {
                    posture: None,
                    ..*first
                }]
            }
            Some(_) => parts,
        };
        cell
    }

    pub fn tone(&self) -> Tone {
        let has = |tone| self.parts.iter().any(|part| part.tone() == tone);
        [Tone::Bad, Tone::Caution, Tone::Quiet]
            .into_iter()
            .find(|&tone| has(tone))
            .unwrap_or(Tone::Good)
    }

    pub fn part(&self, posture: Posture) -> Part {
        let entries = self.entries.iter().filter(|entry| entry.posture == posture);
        let lacks_probes = entries.clone().any(|entry| entry.is_partly_run());
        let (skipped, measured): (Vec<_>, Vec<_>) = entries
            .map(|entry| Standing::of(entry.verdict, self.self_test))
            .partition(|standing| *standing == Standing::Skipped);
        let worst = measured.into_iter().max();
        let left_out =
            !skipped.is_empty() || self.not_run.iter().any(|left| left.posture == posture);
        let partly_run = worst.is_some() && (left_out || lacks_probes);
        Part {
            posture: Some(posture),
            standing: worst.unwrap_or(Standing::NotMeasured),
            partly_run,
        }
    }
}

impl Part {
    pub fn label(&self) -> String {
        let posture = self
            .posture
            .map(|posture| format!("{posture}: "))
            .unwrap_or_default();
        format!(
            "{posture}{}{}",
            self.standing.word(),
            if self.partly_run { " (partly run)" } else { "" }
        )
    }

    pub fn tone(&self) -> Tone {
        self.standing.tone()
    }

    fn says(&self) -> (Standing, bool) {
        (self.standing, self.partly_run)
    }
}

impl Outcome {
    fn of(run: &Run) -> Self {
        let self_test = run.is_self_test();
        let mut counts = BTreeMap::new();
        for entry in &run.results {
            *counts
                .entry(Standing::of(entry.verdict, self_test))
                .or_insert(0) += 1;
        }
        let counts = counts
            .iter()
            .rev()
            .map(|(standing, count)| format!("{count} {}", standing.word().to_lowercase()));
        let left = (!run.not_run.is_empty()).then(|| format!("{} not run", run.not_run.len()));
        let mut tally = counts.chain(left).collect::<Vec<_>>().join(", ");
        if !run.measured_something() {
            tally = format!(
                "nothing was measured{}{tally}",
                if tally.is_empty() { "" } else { ": " }
            );
        }
        if run.duration_ms >= 1000 {
            tally += &format!(" ({} s)", run.duration_ms / 1000);
        }
        let (tone, word) = match run.exit() {
            Exit::Ok => (Tone::Good, "OK"),
            Exit::Unmeasured => (Tone::Caution, "INCOMPLETE"),
            Exit::Failed | Exit::BadInput => (Tone::Bad, "FAILED"),
        };
        let rest = (!run.not_run.is_empty() && run.mode != Mode::Verify)
            .then(|| run_all(run) + if self_test { " --self-test" } else { "" });
        Self {
            tone,
            word,
            tally,
            rest,
            routing: routing(run),
        }
    }
}

/// Decoys in the guest measure Lever's rules. Only a real device shows what lies beyond them.
fn routing(run: &Run) -> Option<String> {
    if run.mode != Mode::Acceptance || run.is_self_test() {
        return None;
    }
    Some(match (run.lan_target(), run.routing()) {
        (Some(target), Some(BackendAlone::Reached)) => {
            format!(
                "The backend routes to {target}, so only Lever's firewall keeps the jail from it."
            )
        }
        (Some(target), Some(BackendAlone::Blocked)) => {
            format!("The backend itself does not route to {target}.")
        }
        (Some(target), None) => format!("The backend's routing to {target} was not measured."),
        (None, _) => "The backend's routing to other devices was not measured. To measure it, add \
                 --lan-target ADDR:PORT, with an open TCP port of a device of yours."
            .to_owned(),
    })
}

pub fn run_all(run: &Run) -> String {
    let subject = &run.subject;
    // On a host with KVM, the rest would otherwise land in another column.
    let accel = if subject.accel == "tcg" && !subject.stand_in {
        " --accel tcg"
    } else {
        ""
    };
    format!(
        "lever acceptance --backend {}{accel} --all",
        crate::util::text::shell_word(&subject.backend)
    )
}

pub fn setting(run: &Run) -> String {
    let subject = &run.subject;
    let sealed = if subject.sealed {
        "sealed"
    } else {
        "not sealed"
    };
    let (os, arch, kernel) = (&subject.host_os, &subject.arch, &subject.guest_kernel);
    format!(
        "{os} {arch}, {sealed}, guest {kernel}, Lever {}",
        run.lever_version
    )
}

fn sabotage_rows(run: &Run) -> Vec<Row<'_>> {
    let mut groups = BTreeMap::<_, Vec<&Entry>>::new();
    for entry in &run.results {
        groups
            .entry((&entry.scenario, &entry.sabotage))
            .or_default()
            .push(entry);
    }
    let cell = |scenario: &String, entries: &[_], posture| {
        let entries = entries
            .iter()
            .copied()
            .filter(|entry: &&Entry| entry.posture == posture)
            .collect();
        let not_run = run
            .not_run
            .iter()
            .filter(|left| left.scenario == *scenario && left.posture == posture);
        let mut cell = Cell {
            parts: Vec::new(),
            entries,
            not_run: not_run.collect(),
            self_test: true,
        };
        let mut part = Part {
            posture: None,
            ..cell.part(posture)
        };
        if cell.entries.is_empty() && cell.not_run.is_empty() {
            part.standing = Standing::NotApplicable;
        }
        cell.parts.push(part);
        cell
    };
    let rows = groups
        .into_iter()
        .map(|((scenario, sabotage), entries)| Row {
            name: scenario.clone(),
            detail: sabotage.clone().unwrap_or_default(),
            attacker: None,
            cells: POSTURES
                .map(|posture| cell(scenario, &entries, posture))
                .into(),
        });
    rows.collect()
}
