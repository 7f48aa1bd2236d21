//! A file for a fleet. PostgreSQL runs it, so this reads only where each statement ends, and its first few words.

use metasrv_catalog::fleet::{ShardScript, ShardStatement, StatementKind};
use metasrv_types::quote_identifier;
use sqlparser::tokenizer::{Location, Token};

use crate::Problem;
use crate::error::{Refusal, Result, excerpt};
use crate::lexer::Lexer;
use crate::limits::{MAX_SCRIPT_BYTES, MAX_SCRIPT_STATEMENTS, MAX_SECRETS};
use crate::parse::{boolean, fold, is_word};
use crate::passwords::{MASK, mask_passwords};
use crate::redact::{LEFT_OUT, redact, redact_psql};
use crate::split::{Body, RawStatement, next_statement};

/// Enough for `CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS name ON ONLY database.schema.table`.
const HEAD_TOKENS: usize = 16;
/// These only print, or guard psql itself.
const IGNORED_COMMANDS: [&str; 7] = ["echo", "qecho", "warn", "timing", "pset", "restrict", "unrestrict"];

/// Returns the statements, and the text as history may keep it.
pub fn split_for_shards(text: &str, file: &str) -> Result<(ShardScript, String), Problem> {
    if text.len() > MAX_SCRIPT_BYTES {
        let message = format!("the text is larger than {} MiB: split it", MAX_SCRIPT_BYTES >> 20);
        return Err(Refusal::too_large(Location::new(1, 1), message).into());
    }
    let mut splitter =
        Splitter { script: ShardScript { file: file.into(), ..ShardScript::default() }, in_block: false };
    let (mut lexer, mut kept, mut copied) = (Lexer::new(text), String::new(), 0);
    while let Some(raw) = next_statement(&mut lexer) {
        kept += &mask_passwords(&text[copied..raw.offset]);
        copied = raw.offset + raw.text.len();
        let data = raw.copy_data.clone();
        kept += &splitter.add(raw, text, &mut lexer.backslash_escapes)?;
        if let Some(data) = data {
            kept.extend([&mask_passwords(&text[copied..data.start]), LEFT_OUT, "\n\\.\n"]);
            copied = data.end;
        }
    }
    Ok((splitter.script, kept + &mask_passwords(&text[copied..])))
}

struct Splitter {
    script: ShardScript,
    in_block: bool,
}

impl Splitter {
    /// Returns the statement as history may keep it.
    fn add(&mut self, raw: RawStatement, file: &str, backslash_escapes: &mut bool) -> Result<String> {
        let RawStatement { at, text, copy_data, body, .. } = raw;
        match body {
            Ok(Body::Psql(name)) if IGNORED_COMMANDS.contains(&name) || text.starts_with("\\set ON_ERROR_STOP") => {
                return Ok(redact_psql(name, text));
            }
            Ok(Body::Psql(name)) => {
                let message = format!("\\{} is a command of psql, and shards run only SQL", excerpt(name));
                return Err(Refusal::syntax(at, message));
            }
            // Any other fault leaves the statement's end certain, and PostgreSQL is the judge of it.
            Err(refusal) if refusal.message.contains("never closed") || copy_data.is_some() => return Err(refusal),
            _ => {}
        }
        if text.contains('\0') {
            return Err(Refusal::syntax(at, "a statement cannot hold a zero byte"));
        }
        if self.script.statements.len() == MAX_SCRIPT_STATEMENTS {
            return Err(Refusal::too_large(at, format!("there are more than {MAX_SCRIPT_STATEMENTS} statements")));
        }
        let head = Head(tokens(text, *backslash_escapes).take(HEAD_TOKENS).collect());
        let (kept, secrets) = hide_secrets(text, *backslash_escapes, &head);
        let Some(sent) = self.control(&head, text, at)? else { return Ok(kept) };
        let kind = kind_of(&head, text, *backslash_escapes);
        match head.setting() {
            // The text is UTF-8 by now, whatever the file was.
            Some(("client_encoding" | "names", _)) => return Ok(kept),
            Some(("standard_conforming_strings", value)) => *backslash_escapes = boolean(&value) == Some(false),
            _ => {}
        }
        self.script.is_stepwise |= kind.runs_alone();
        let rows = |data: std::ops::Range<usize>| file[data].trim_end().trim_end_matches("\\.").to_owned();
        self.script.statements.push(ShardStatement {
            line: at.line as u32,
            text: sent,
            shown: excerpt(&kept),
            secrets,
            copy_data: copy_data.map(rows),
            kind,
            in_block: self.in_block,
            commits: false,
        });
        Ok(kept)
    }

    /// The file's own BEGIN and COMMIT never reach a shard. Returns what is sent in the statement's place.
    fn control(&mut self, head: &Head, text: &str, at: Location) -> Result<Option<String>> {
        let is_rollback = (head.starts("ROLLBACK") && !head.has("TO")) || head.starts("ABORT");
        let is_prepare =
            head.starts("PREPARE TRANSACTION") && matches!(head.0.get(2), Some(Token::SingleQuotedString(_)));
        if is_rollback || is_prepare || head.starts("COMMIT PREPARED") {
            let message = "metasrv ends the transaction on every shard, so a file may only COMMIT. To try a file and \
                           roll it back, use --rehearse";
            return Err(Refusal::syntax(at, message));
        }
        let opens = head.starts("BEGIN") || head.starts("START TRANSACTION");
        if !opens && !head.starts("COMMIT") && !head.starts("END") {
            return Ok(Some(text.to_owned()));
        }
        let is_noise = |token: &&Token| ["WORK", "TRANSACTION"].iter().any(|word| is_word(token, word));
        let rest = Head(head.0[1..].iter().skip_while(is_noise).cloned().collect());
        if opens {
            self.in_block = true;
            let modes: Vec<_> = rest.0.iter().map(ToString::to_string).collect();
            return Ok((!modes.is_empty()).then(|| format!("SET TRANSACTION {}", modes.join(" "))));
        }
        let is_only = |words: &str| rest.starts(words) && rest.0.len() == words.split(' ').count();
        if !rest.0.is_empty() && !is_only("AND CHAIN") && !is_only("AND NO CHAIN") {
            return Err(Refusal::syntax(at, "syntax error: expected a semicolon after the end of the transaction"));
        }
        self.in_block = rest.starts("AND CHAIN");
        self.script.statements.last_mut().into_iter().for_each(|last| last.commits = true);
        Ok(None)
    }
}

/// The tokens that can be read.
fn tokens(text: &str, backslash_escapes: bool) -> impl Iterator<Item = Token> {
    let mut lexer = Lexer::new(text);
    lexer.backslash_escapes = backslash_escapes;
    let next = move || {
        lexer.skip_blanks().ok()?;
        (!lexer.rest().is_empty()).then(|| lexer.token().ok().map(|token| token.token))
    };
    std::iter::from_fn(next).flatten()
}

/// A statement's first tokens.
struct Head(Vec<Token>);

impl Head {
    fn starts(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(index, word)| self.0.get(index).is_some_and(|token| is_word(token, word)))
    }

    fn has(&self, word: &str) -> bool {
        self.0.iter().any(|token| is_word(token, word))
    }

    /// The two settings that change how the file is read, with the value that a `SET` or `RESET` gives.
    fn setting(&self) -> Option<(&'static str, String)> {
        let is_named = |name: &&str| self.0.iter().take(3).any(|token| is_word(token, name));
        let names = ["client_encoding", "names", "standard_conforming_strings"];
        let name = names.into_iter().find(is_named).filter(|_| self.starts("SET") || self.starts("RESET"))?;
        Some((name, self.0.last()?.to_string().trim_matches('\'').to_ascii_lowercase()))
    }

    /// Of `CREATE INDEX CONCURRENTLY`.
    fn index(&self) -> Option<StatementKind> {
        let name = |token: &Token| match token {
            Token::Word(word) => Some(fold(&word.value, word.quote_style)),
            _ => None,
        };
        let on = self.0.iter().position(|token| is_word(token, "ON"))?;
        let rest = &self.0[on + 1..];
        let rest = &rest[usize::from(is_word(rest.first()?, "ONLY"))..];
        let parts = 1 + rest.iter().skip(1).step_by(2).take_while(|token| **token == Token::Period).count();
        let quoted = |token| Some(quote_identifier(&name(token)?).into_owned());
        let table: Vec<_> = rest.iter().step_by(2).take(parts).map(quoted).collect::<Option<_>>()?;
        let named = Some(&self.0[on - 1]).filter(|token| !is_word(token, "CONCURRENTLY"));
        Some(StatementKind::BuildIndex { table: table.join("."), name: named.and_then(name) })
    }
}

/// PostgreSQL refuses a few more in a transaction. Those are found out when it does.
fn kind_of(head: &Head, text: &str, backslash_escapes: bool) -> StatementKind {
    let is_local = ["SET LOCAL", "SET TRANSACTION", "SET CONSTRAINTS"].iter().any(|words| head.starts(words));
    // As pg_dump writes it.
    let is_set_config = matches!(&head.0[..], [.., Token::SingleQuotedString(_), Token::Comma, scope, Token::RParen]
        if head.starts("SELECT") && head.has("set_config") && head.0.len() <= 11 && is_word(scope, "false"));
    let is_concurrent = || tokens(text, backslash_escapes).any(|token| is_word(&token, "CONCURRENTLY"));
    if (head.starts("SET") && !is_local) || head.starts("RESET") || is_set_config {
        StatementKind::Setting
    } else if head.starts("CREATE INDEX CONCURRENTLY") || head.starts("CREATE UNIQUE INDEX CONCURRENTLY") {
        head.index().unwrap_or(StatementKind::Unrepeatable)
    } else if head.starts("DROP INDEX CONCURRENTLY") || (head.starts("REINDEX") && is_concurrent()) {
        StatementKind::Concurrent
    } else if head.starts("VACUUM") {
        StatementKind::Maintenance
    } else {
        StatementKind::Plain
    }
}

/// The text as history may keep it, and the strings that PostgreSQL's messages about it must not repeat.
fn hide_secrets(text: &str, backslash_escapes: bool, head: &Head) -> (String, Vec<String>) {
    let (kept, lowercase) = (redact(text, backslash_escapes), text.to_ascii_lowercase());
    // A slip of the pen must not give a role's password away.
    let is_role = ["CREATE ROLE", "ALTER ROLE", "CREATE USER", "ALTER USER"].iter().any(|words| head.starts(words));
    if !is_role && !lowercase.contains("password") && !lowercase.contains("://") {
        return (kept, Vec::new());
    }
    let strings = |text: &str| -> Vec<String> {
        let value = |token| if let Token::SingleQuotedString(value) = token { Some(value) } else { None };
        tokens(text, backslash_escapes).filter_map(value).filter(|it| it.len() > 2).take(MAX_SECRETS).collect()
    };
    let mut secrets = strings(text);
    if head.starts("DO") {
        secrets = secrets.iter().flat_map(|body| strings(body)).collect();
    }
    if !is_role {
        secrets.retain(|value| !kept.contains(value));
        return (kept, secrets);
    }
    let start = kept.find(['\'', '$']).map_or_else(|| kept.clone(), |quote| format!("{}'{MASK}'", &kept[..quote]));
    (if secrets.iter().any(|value| kept.contains(value)) { start } else { kept }, secrets)
}
