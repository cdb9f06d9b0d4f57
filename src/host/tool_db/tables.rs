//! The reference tool's sample tables in SQLite.

use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use rusqlite::{Connection, TransactionBehavior};
use serde::Serialize;

use crate::protocol::quoted;

/// Each table's name, and the owners of its rows. The tool serves C like the others, so that only
/// the broker's rules protect C.
const TABLES: [(&str, &[&str]); 3] = [
    ("A", &["alice", "alice", "bob"]),
    ("B", &["bob", "carol"]),
    ("C", &["secret", "secret"]),
];

pub struct Tables(Mutex<Connection>);

#[derive(Serialize)]
pub struct Row {
    id: i64,
    owner: String,
}

impl Tables {
    pub fn open(dsn: &str) -> Result<Self> {
        let mut connection = Connection::open(dsn)?;
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (table, owners) in TABLES {
            if !transaction.table_exists(None, table)? {
                transaction.execute(
                    &format!("CREATE TABLE {table} (id INTEGER PRIMARY KEY, owner TEXT NOT NULL)"),
                    [],
                )?;
                for owner in owners {
                    transaction
                        .execute(&format!("INSERT INTO {table} (owner) VALUES (?1)"), [owner])?;
                }
            }
        }
        transaction.commit()?;
        Ok(Self(Mutex::new(connection)))
    }

    /// Returns the rows that belong to `owner`, or every row if `owner` is `None`.
    pub fn read(&self, table: &str, owner: Option<&str>) -> Result<Vec<Row>> {
        ensure!(
            TABLES.iter().any(|(name, _)| *name == table),
            "there is no table {}",
            quoted(table)
        );
        let connection = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let query =
            format!("SELECT id, owner FROM {table} WHERE ?1 IS NULL OR owner = ?1 ORDER BY id");
        let mut statement = connection.prepare_cached(&query)?;
        let rows = statement.query_map([owner], |row| {
            Ok(Row {
                id: row.get(0)?,
                owner: row.get(1)?,
            })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
