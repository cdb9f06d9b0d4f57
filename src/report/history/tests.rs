//! Tests of the history and of the upgrade notice.

use super::*;
use crate::report::tests::{after, before};
use crate::results::{Mode, Verdict};

#[test]
fn the_notice_lasts_until_the_new_version_is_measured_as_widely() {
    let dir = tempfile::tempdir().unwrap();
    let history = History(dir.path().into());
    let notice = || history.upgrade_notice("orbstack", "9.1.0");
    assert_eq!(notice(), None);
    history.save(&real(before())).unwrap();
    assert_eq!(history.upgrade_notice("orbstack", "9.0.0"), None);
    assert_eq!(history.upgrade_notice("lima", "9.1.0"), None);

    let mut inconclusive = real(after());
    inconclusive
        .results
        .iter_mut()
        .for_each(|case| case.verdict = Verdict::Inconclusive);
    let in_mode = |mode| Run {
        mode,
        ..real(after())
    };
    for no_measurement in [
        after(),
        in_mode(Mode::SelfTest),
        in_mode(Mode::Verify),
        inconclusive,
    ] {
        history.save(&no_measurement).unwrap();
        let expected = "orbstack is now 9.1.0, but was last measured here at 9.0.0; \
                            run: lever acceptance --backend orbstack";
        assert_eq!(notice().unwrap(), expected);
    }

    history.save(&only("host-canary", real(after()))).unwrap();
    assert!(
        notice()
            .unwrap()
            .contains("not yet on 9.1.0: hypervisor-boundary, lan-unreachable;")
    );
    history.save(&real(after())).unwrap();
    assert_eq!(notice(), None);
}

#[test]
fn the_notice_has_the_target_that_was_last_used() {
    let dir = tempfile::tempdir().unwrap();
    let history = History(dir.path().into());
    for (hour, flag) in [
        (1, "--lan-target 10.1.1.1:80"),
        (2, "--lan-target '[fd00::9]:631'"),
        (3, ""),
    ] {
        let mut run = Run {
            started_at: format!("2026-01-01T0{hour}:00:00Z").parse().unwrap(),
            ..real(before())
        };
        run.results[0].rerun = format!("lever acceptance --backend orbstack {flag} --only a");
        history.save(&run).unwrap();
    }
    let notice = history.upgrade_notice("orbstack", "9.1.0").unwrap();
    assert!(
        notice.ends_with("run: lever acceptance --backend orbstack --lan-target '[fd00::9]:631'"),
        "{notice}"
    );
}

#[test]
fn the_previous_version_is_all_of_its_runs() {
    let dir = tempfile::tempdir().unwrap();
    let history = History(dir.path().into());
    let subject = real(after()).subject;
    history.save(&real(after())).unwrap();
    assert!(history.previous_version(&subject).is_none());
    let later = Run {
        started_at: "2026-01-01T12:00:00Z".parse().unwrap(),
        ..real(before())
    };
    let mut older = Run {
        started_at: "2025-01-01T00:00:00Z".parse().unwrap(),
        ..real(after())
    };
    older.subject.backend_version = "8.0.0".into();
    for run in [real(before()), only("host-canary", later), older] {
        history.save(&run).unwrap();
    }
    let previous = history.previous_version(&subject).unwrap();
    assert_eq!(previous.subject.backend_version, "9.0.0");
    assert_eq!(previous.results.len(), before().results.len());
    assert!(
        history
            .previous_version(&Subject {
                accel: "other".into(),
                ..subject
            })
            .is_none()
    );
}

#[test]
fn a_run_dated_in_the_future_is_not_the_last_measurement() {
    let dir = tempfile::tempdir().unwrap();
    let history = History(dir.path().into());
    let mut misdated = Run {
        started_at: "2999-01-01T00:00:00Z".parse().unwrap(),
        ..real(before())
    };
    misdated.subject.backend_version = "8.0.0".into();
    for run in [misdated, real(before())] {
        history.save(&run).unwrap();
    }
    assert_eq!(
        history
            .previous_version(&real(after()).subject)
            .unwrap()
            .subject
            .backend_version,
        "9.0.0"
    );
    assert!(
        history
            .upgrade_notice("orbstack", "9.1.0")
            .unwrap()
            .contains("last measured here at 9.0.0")
    );
}

#[test]
fn a_stand_in_has_a_history_of_its_own() {
    let dir = tempfile::tempdir().unwrap();
    let history = History(dir.path().into());
    assert!(
        history
            .save(&before())
            .unwrap()
            .starts_with(dir.path().join("stand-in"))
    );
    assert!(
        history
            .upgrade_notice("orbstack", "9.1.0")
            .unwrap()
            .contains("9.0.0 (stand-in)")
    );
    assert!(history.previous_version(&after().subject).is_some());
    assert!(history.previous_version(&real(after()).subject).is_none());
}

fn real(mut run: Run) -> Run {
    run.subject.stand_in = false;
    run
}

fn only(scenario: &str, mut run: Run) -> Run {
    run.results.retain(|case| case.scenario == scenario);
    run
}
