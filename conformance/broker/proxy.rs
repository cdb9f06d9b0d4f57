//! Tests of reaching the model API through the HTTP proxy in the broker's environment.

use serde_json::json;

use crate::support::*;

/// `user:p@ss` in base64.
const CREDENTIALS: &str = "Basic dXNlcjpwQHNz";

fn serve(instance: &mut Instance, variables: &[(&str, &str)]) {
    instance.save();
    let mut command = instance.lever(&["broker", "serve"]);
    command
        .envs(variables.iter().copied())
        .env("SSL_CERT_FILE", instance.path("trusted.pem"));
    instance.broker = Some(Running(command.spawn().unwrap()));
    eventually("the broker is ready", || {
        instance.try_admin("GET /epoch", &[], "").is_ok()
    });
}

fn ask(instance: &Instance) -> Reply {
    instance.manager().send(
        "POST /llm/v1/messages",
        &[&instance.manager().llm_header()],
        "{}",
    )
}

#[test]
fn an_https_api_is_reached_through_a_tunnel() {
    let api = rcgen::generate_simple_self_signed(["model.test".to_owned()]).unwrap();
    let upstream = Mock::with_tls(&api.cert.pem(), &api.signing_key);
    let proxy = Relay::tunnel(upstream.port);
    let mut instance = Instance::new(Mock::always_ok());
    instance.write("trusted.pem", &api.cert.pem(), 0o600);
    instance.config["broker"]["llm_upstream"] = json!("https://model.test");
    serve(
        &mut instance,
        &[(
            "HTTPS_PROXY",
            &format!("http://user:p%40ss@127.0.0.1:{}", proxy.port),
        )],
    );

    ask(&instance).ok();
    let (connect, seen) = (proxy.opened().remove(0), upstream.last());
    assert!(
        connect.starts_with("CONNECT model.test:443 HTTP/1.1\r\n"),
        "{connect}"
    );
    assert!(
        connect.contains(CREDENTIALS) && !connect.contains(API_KEY),
        "{connect}"
    );
    assert_eq!(
        (seen.route(), seen.header("x-api-key")),
        ("POST /v1/messages", Some(API_KEY))
    );
    assert_eq!(seen.header("proxy-authorization"), None);
}

#[test]
fn an_http_api_is_named_to_the_proxy_and_tools_are_not() {
    let proxy = Mock::always_ok();
    let mut instance = Instance::new(Mock::always_ok());
    instance.config["broker"]["llm_upstream"] = json!("http://model.test:8080/api");
    serve(
        &mut instance,
        &[(
            "http_proxy",
            &format!("user:p%40ss@127.0.0.1:{}", proxy.port),
        )],
    );

    ask(&instance).ok();
    assert_eq!(
        proxy.last().route(),
        "POST http://model.test:8080/api/v1/messages"
    );
    assert_eq!(
        proxy.last().header("proxy-authorization"),
        Some(CREDENTIALS)
    );
    instance
        .manager()
        .read(&instance.manager().obtain("ext", "read"))
        .ok();
    assert_eq!((proxy.seen().len(), instance.mock.seen().len()), (1, 1));
}

#[test]
fn a_proxy_may_itself_speak_tls() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let proxy = Mock::with_tls(&own.cert.pem(), &own.signing_key);
    let mut instance = Instance::new(Mock::always_ok());
    instance.write("trusted.pem", &own.cert.pem(), 0o600);
    instance.config["broker"]["llm_upstream"] = json!("http://model.test");
    serve(
        &mut instance,
        &[("HTTP_PROXY", &format!("https://127.0.0.1:{}", proxy.port))],
    );
    ask(&instance).ok();
    assert_eq!(proxy.last().route(), "POST http://model.test/v1/messages");
}

#[test]
fn an_api_on_loopback_is_reached_directly() {
    let proxy = Mock::always_ok();
    let mut instance = Instance::new(Mock::always_ok());
    serve(
        &mut instance,
        &[("HTTP_PROXY", &format!("http://127.0.0.1:{}", proxy.port))],
    );
    ask(&instance).ok();
    assert_eq!((proxy.seen().len(), instance.mock.seen().len()), (0, 1));
}

#[test]
fn a_proxy_that_refuses_is_named_and_its_password_is_not() {
    let proxy = Mock::new(|_, out| out.answer("407 Proxy Authentication Required", "", ""));
    for (variable, upstream) in [
        ("HTTPS_PROXY", "https://model.test"),
        ("HTTP_PROXY", "http://model.test"),
    ] {
        let mut instance = Instance::new(Mock::always_ok());
        instance.config["broker"]["llm_upstream"] = json!(upstream);
        serve(
            &mut instance,
            &[(
                variable,
                &format!("http://user:hunter2@127.0.0.1:{}", proxy.port),
            )],
        );
        let reply = ask(&instance);
        reply.refused(502, "upstream-unavailable");
        assert_has(&reply.body, variable);
        assert_has(&reply.body, "407");
        assert!(!reply.body.contains("hunter2"), "{}", reply.body);
    }
}
