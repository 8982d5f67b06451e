//! The one description of each column of the ledger.

use crate::{Column, Role};

/// Each column, the role of the spans that fill it, and the collector that measures it. Where
/// several apply to a moment, the first wins.
const TABLE: &[(Column, Option<Role>, Option<&str>)] = &[
    (Column::Gc, Some(Role::Gc), Some("gc")),
    (Column::PeerWait, Some(Role::PeerWait), Some("collectives")),
    (Column::DeviceWait, Some(Role::DeviceWait), Some("sync")),
    (Column::RunQueue, Some(Role::RunQueue), Some("sched")),
    (Column::Paging, Some(Role::Paging), Some("paging")),
    (Column::Gil, Some(Role::GilWait), Some("gil")),
    (Column::Data, Some(Role::Data), Some("stages")),
    (Column::Io, Some(Role::Io), Some("io")),
    (Column::Lock, Some(Role::LockWait), Some("locks")),
    (Column::Running, None, Some("sched")),
    (Column::Unexplained, None, None),
];

/// All columns, in the order of their precedence.
pub const COLUMNS: [Column; TABLE.len()] = {
    let (mut columns, mut index) = ([Column::Unexplained; TABLE.len()], 0);
    while index < TABLE.len() {
        columns[index] = TABLE[index].0;
        index += 1;
    }
    columns
};

impl Column {
    /// The column that spans of this role fill.
    pub fn of(role: Role) -> Option<Self> {
        TABLE.iter().find(|row| row.1 == Some(role)).map(|row| row.0)
    }

    /// The role of the spans that fill it.
    pub fn role(self) -> Option<Role> {
        TABLE.iter().find(|row| row.0 == self)?.1
    }

    /// The collector that measures it.
    pub fn collector(self) -> Option<&'static str> {
        TABLE.iter().find(|row| row.0 == self)?.2
    }
}

/// Whether the ledger has a column for spans of this role.
pub fn has_column(role: Role) -> bool {
    Column::of(role).is_some()
}
