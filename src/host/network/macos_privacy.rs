//! macOS's Local Network privacy, which refuses a program's LAN traffic as if there were no route.

use std::io;

const HINT: &str = "allow the app that runs Lever, such as your terminal, in System Settings > Privacy & Security > \
                    Local Network. Under tmux or launchd, Lever may lack that permission even so";

/// If the privacy setting could have caused `error`, adds a hint about the setting.
pub fn explain(error: io::Error) -> io::Error {
    explain_on(std::env::consts::OS, error)
}

fn explain_on(os: &str, error: io::Error) -> io::Error {
    if os == "macos" && error.kind() == io::ErrorKind::HostUnreachable {
        return io::Error::new(error.kind(), format!("{error}; {HINT}"));
    }
    error
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_no_route_on_a_mac_names_the_setting() {
        let names_it = |os, code| {
            super::explain_on(os, std::io::Error::from_raw_os_error(code))
                .to_string()
                .contains("Local Network")
        };
        assert!(names_it("macos", libc::EHOSTUNREACH));
        assert!(!names_it("linux", libc::EHOSTUNREACH) && !names_it("macos", libc::ECONNREFUSED));
    }
}
