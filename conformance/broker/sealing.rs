//! Tests of `seal::enter`, which reruns a test in a closed network namespace.

use crate::support::seal;

#[test]
fn a_sealed_test_sees_only_loopback() {
    if seal::enter() {
        assert!(
            if_addrs::get_if_addrs()
                .unwrap()
                .iter()
                .all(|interface| interface.name == "lo")
        );
    }
}

#[test]
fn a_second_run_that_matches_no_test_fails() {
    let misnamed = std::thread::Builder::new()
        .name("no::such_test".into())
        .spawn(seal::enter)
        .unwrap();
    let panic = misnamed
        .join()
        .expect_err("a test that never ran has passed");
    assert!(
        panic
            .downcast_ref::<String>()
            .unwrap()
            .contains("did not run")
    );
}
