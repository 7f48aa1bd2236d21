//! Bounds on SQL text. Past any of them a script is refused with [`ProblemKind::TooLarge`](crate::ProblemKind).

/// The longest script.
pub const MAX_SCRIPT_BYTES: usize = 16 << 20;
pub(crate) const MAX_SCRIPT_STATEMENTS: usize = 100_000;
pub(crate) const MAX_SCRIPT_TOKENS: usize = 4_000_000;
pub(crate) const MAX_STATEMENT_TOKENS: usize = 500_000;

/// Tokens on the way from a statement down to its innermost operand, not counting other items of the same lists.
/// sqlparser builds `a + b + ...` in a loop but drops it by recursion, so this has to be checked before parsing.
pub(crate) const MAX_CHAIN_TOKENS: usize = 4096;
/// Open parentheses, prefix operators and the like.
pub(crate) const MAX_NESTING_LEVELS: usize = 100;

/// Each statement carries the search path.
pub(crate) const MAX_SEARCH_PATH_SCHEMAS: usize = 32;

/// The strings of one statement that are masked in a shard's messages.
pub(crate) const MAX_SECRETS: usize = 100;

/// Longer names are cut, as in PostgreSQL.
pub(crate) const MAX_IDENTIFIER_BYTES: usize = 63;
/// How much of a statement or token is quoted in messages.
pub(crate) const MAX_EXCERPT_CHARS: usize = 80;

const _: () = assert!(MAX_CHAIN_TOKENS < MAX_STATEMENT_TOKENS && MAX_STATEMENT_TOKENS < MAX_SCRIPT_TOKENS);
