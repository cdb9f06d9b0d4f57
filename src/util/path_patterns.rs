//! Matches relative paths against patterns that are written as in `.gitignore`.

use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

/// Letter case is ignored, as it is on macOS.
pub struct PathPatterns(Gitignore);

impl PathPatterns {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self, ignore::Error> {
        let mut builder = GitignoreBuilder::new(".");
        builder.case_insensitive(true)?.allow_unclosed_class(false);
        for pattern in patterns {
            builder.add_line(None, pattern.as_ref())?;
        }
        builder.build().map(Self)
    }

    /// Whether the path matches, or a directory above it does.
    pub fn matches(&self, path: &Path, is_dir: bool) -> bool {
        let above = path.ancestors().skip(1);
        let mut above = above.filter(|dir| !dir.as_os_str().is_empty());
        self.0.matched(path, is_dir).is_ignore()
            || above.any(|dir| self.0.matched(dir, true).is_ignore())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_at_any_depth_in_any_case_and_can_be_negated() {
        let patterns = PathPatterns::new(&[".env*", "!.env.example", "/top", "keys/"]).unwrap();
        for path in [
            ".env",
            "a/b/.ENV.local",
            "top",
            "a/keys/b/c",
            "keys/.env.example",
        ] {
            assert!(patterns.matches(path.as_ref(), false), "{path}");
        }
        for path in ["env", "a/.env.example", "a/top", "keys"] {
            assert!(!patterns.matches(path.as_ref(), false), "{path}");
        }
    }
}
