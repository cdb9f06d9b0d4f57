//! Removes the credentials from a remote's URL.

/// Returns `None` for a path on the host, or a URL of a kind that is not known to be harmless.
pub fn without_credentials(url: &str) -> Option<String> {
    let Some((scheme, rest)) = url.split_once("://") else {
        // The form `user@host:path` has no place for a password.
        let (host, path) = url.split_once(':')?;
        let is_ssh = !host.contains('/') && !path.contains('@') && !path.starts_with(':');
        return is_ssh.then(|| url.to_owned());
    };
    let scheme = scheme.to_ascii_lowercase();
    // People paste passwords with `/` or `#` in them, so look for the last `@` first.
    let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    if login.contains('?') {
        // The `@` may be in the query, and what follows it may be a secret.
        return None;
    }
    let place = place.split(['?', '#']).next()?;
    match (scheme.as_str(), login.split(':').next()?) {
        ("ssh", user) if !user.is_empty() => Some(format!("ssh://{user}@{place}")),
        // Over HTTP the user's name is often the token itself.
        ("http" | "https" | "git" | "ssh", _) => Some(format!("{scheme}://{place}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_form_of_a_secret_survives() {
        let plain = Some("https://example.test/a.git");
        for (url, expected) in [
            ("https://example.test/a.git", plain),
            ("https://SECRET@example.test/a.git", plain),
            ("HTTPS://me:SE@C/R#ET@example.test/a.git", plain),
            ("https://example.test/a.git?token=SECRET", plain),
            (
                "ssh://git:SECRET@example.test/a",
                Some("ssh://git@example.test/a"),
            ),
            ("git@example.test:a.git", Some("git@example.test:a.git")),
            ("me:SECRET@example.test:a.git", None),
            (
                "https://example.test/a.git?user=me@example.test&token=SECRET",
                None,
            ),
            ("helper::SECRET", None),
            ("s3://SECRET/a", None),
            ("/home/me/a", None),
            ("file:///home/me/a", None),
        ] {
            assert_eq!(
                super::without_credentials(url).as_deref(),
                expected,
                "{url}"
            );
        }
    }
}
