//! Stores one agent's messages in SQLite, so that a change does not rewrite the whole mailbox.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, Params, params};
use serde::Deserialize;

use crate::protocol::agents::{Event, SendRequest};
use crate::util::files;

/// The database's `user_version`. Version 1 was a JSON file.
const VERSION: u32 = 2;
/// How many read messages a mailbox keeps.
const READ_KEPT: usize = 64;

const SCHEMA: &str = "
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        read INTEGER NOT NULL,
        interrupt INTEGER NOT NULL,
        time TEXT NOT NULL,
        sender TEXT NOT NULL,
        body TEXT NOT NULL
    );
    CREATE INDEX by_state ON messages (read);
    CREATE INDEX by_sender ON messages (read, sender);";
const INSERT: &str = "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?)";
const LATEST_READ: &str = "SELECT id FROM messages WHERE read = 1 ORDER BY id DESC LIMIT ?";

/// An open mailbox. Each method that changes the mailbox syncs it to disk before returning.
pub struct Mailbox(Connection);

#[derive(Deserialize)]
struct Version1 {
    last_id: u64,
    events: Vec<Event>,
}

impl Mailbox {
    /// Opens the database, or creates it and imports the version 1 JSON file with the same stem.
    pub fn open(path: &Path) -> Result<Self> {
        files::private_dir(
            path.parent()
                .context("the mailbox's path has no directory")?,
        )?;
        // Create the file first, because SQLite would make it world-readable.
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)?;
        let mut mailbox = Self(Connection::open(path)?);
        mailbox
            .0
            .execute_batch("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")?;
        let version: u32 = mailbox
            .0
            .pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(
            version <= VERSION,
            "the mailbox was written by a newer Lever; upgrade Lever"
        );
        if version == 0 {
            mailbox.create(&path.with_extension("json"))?;
        }
        Ok(mailbox)
    }

    pub fn count_unread_from(&self, sender: &str) -> Result<usize> {
        let query = "SELECT count(*) FROM messages WHERE read = 0 AND sender = ?";
        Ok(self.0.query_row(query, [sender], |row| row.get(0))?)
    }

    pub fn add(&self, sender: &str, message: &SendRequest) -> Result<()> {
        let time = jiff::Timestamp::now().to_string();
        self.0.execute(
            INSERT,
            params![
                None::<u64>,
                false,
                message.interrupt,
                time,
                sender,
                message.body
            ],
        )?;
        Ok(())
    }

    pub fn unread_after(&self, id: u64) -> Result<Vec<Event>> {
        self.select("read = 0 AND id > ?", [clamp(id)])
    }

    /// Returns the unread messages, and the latest [`READ_KEPT`] read messages.
    pub fn all(&self) -> Result<Vec<Event>> {
        self.select(&format!("read = 0 OR id IN ({LATEST_READ})"), [READ_KEPT])
    }

    /// Marks the unread messages up to the id `through` as read, and returns their ids.
    pub fn mark_read(&mut self, through: u64) -> Result<Vec<u64>> {
        let change = self.0.transaction()?;
        // Prune old read messages first, so that `mark_unread` can still restore every message that
        // this call marks.
        change.execute(
            &format!("DELETE FROM messages WHERE read = 1 AND id NOT IN ({LATEST_READ})"),
            [READ_KEPT],
        )?;
        let marked: Vec<u64> = change
            .prepare("UPDATE messages SET read = 1 WHERE read = 0 AND id <= ? RETURNING id")?
            .query_map([clamp(through)], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        if !marked.is_empty() {
            change.commit()?;
        }
        Ok(marked)
    }

    pub fn mark_unread(&mut self, ids: &[u64]) -> Result<()> {
        let change = self.0.transaction()?;
        for id in ids {
            change.execute("UPDATE messages SET read = 0 WHERE id = ?", [id])?;
        }
        Ok(change.commit()?)
    }

    /// Creates the schema and imports the JSON file in one transaction, so that the next open
    /// retries a failed import.
    fn create(&mut self, json: &Path) -> Result<()> {
        let old = files::read_versioned::<Version1>(json, 1)?;
        self.0.pragma_update(None, "auto_vacuum", "FULL")?;
        let change = self.0.transaction()?;
        change.execute_batch(SCHEMA)?;
        change.pragma_update(None, "user_version", VERSION)?;
        let Some(Version1 { last_id, events }) = old else {
            return Ok(change.commit()?);
        };
        change.execute(
            "INSERT INTO sqlite_sequence VALUES ('messages', ?)",
            [last_id],
        )?;
        for Event {
            id,
            time,
            from,
            body,
            interrupt,
            read,
        } in events
        {
            change.execute(
                INSERT,
                params![id, read, interrupt, time.to_string(), from, body],
            )?;
        }
        change.commit()?;
        fs::remove_file(json).with_context(|| format!("cannot remove {}", json.display()))
    }

    fn select(&self, condition: &str, values: impl Params) -> Result<Vec<Event>> {
        let mut query = self.0.prepare(&format!(
            "SELECT * FROM messages WHERE {condition} ORDER BY id"
        ))?;
        let events = query.query_and_then(values, |row| {
            Ok(Event {
                id: row.get("id")?,
                time: row.get::<_, String>("time")?.parse()?,
                from: row.get("sender")?,
                body: row.get("body")?,
                interrupt: row.get("interrupt")?,
                read: row.get("read")?,
            })
        })?;
        events.collect()
    }
}

/// Converts an id to SQLite's signed integer type.
fn clamp(id: u64) -> i64 {
    id.try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_messages_do_not_pile_up() {
        let dir = tempfile::tempdir().unwrap();
        let mut mailbox = Mailbox::open(&dir.path().join("a.db")).unwrap();
        let message = SendRequest {
            to: "a".into(),
            body: "x".into(),
            interrupt: false,
        };
        for batch in [70, 1] {
            (0..batch).for_each(|_| mailbox.add("b", &message).unwrap());
            assert_eq!(mailbox.mark_read(u64::MAX).unwrap().len(), batch);
        }
        assert_eq!(mailbox.select("true", []).unwrap().len(), READ_KEPT + 1);
    }

    #[test]
    fn a_newer_version_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.db");
        Mailbox::open(&path)
            .unwrap()
            .0
            .pragma_update(None, "user_version", VERSION + 1)
            .unwrap();
        assert!(
            Mailbox::open(&path)
                .err()
                .unwrap()
                .to_string()
                .contains("newer Lever")
        );
    }
}
