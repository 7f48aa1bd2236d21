//! Cuts a script into statements as psql does, so that a fault or an unknown statement never hides the next one.

use std::ops::Range;

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use crate::error::{Refusal, Result};
use crate::lexer::Lexer;
use crate::limits::{MAX_CHAIN_TOKENS, MAX_NESTING_LEVELS, MAX_STATEMENT_TOKENS};

/// One statement or psql command.
pub(crate) struct RawStatement<'a> {
    pub at: Location,
    /// The byte at which `text` starts in the script.
    pub offset: usize,
    /// Without the closing semicolon.
    pub text: &'a str,
    /// The bytes of the script that hold the rows of a `COPY ... FROM stdin`, and the line that ends them.
    pub copy_data: Option<Range<usize>>,
    pub body: Result<Body<'a>>,
}

pub(crate) enum Body<'a> {
    /// Ends with an end-of-file token, which stands where the statement ends.
    Sql(Vec<TokenWithSpan>),
    /// The name of a backslash command.
    Psql(&'a str),
}

pub(crate) fn next_statement<'a>(lexer: &mut Lexer<'a>) -> Option<RawStatement<'a>> {
    loop {
        if let Err(refusal) = lexer.skip_blanks() {
            return Some(RawStatement {
                at: refusal.at,
                offset: lexer.offset(),
                text: "",
                copy_data: None,
                body: Err(refusal),
            });
        }
        match lexer.rest().as_bytes() {
            [] => return None,
            [b';', ..] => drop(lexer.token()),
            [b'\\', ..] => return Some(psql_command(lexer)),
            _ => return Some(statement(lexer)),
        }
    }
}

fn psql_command<'a>(lexer: &mut Lexer<'a>) -> RawStatement<'a> {
    let (at, offset) = (lexer.location(), lexer.offset());
    let text = lexer.take_line();
    let name = text[1..].split(char::is_whitespace).next().unwrap_or_default();
    let reads_data = name.eq_ignore_ascii_case("copy") && {
        let words: Vec<_> = text.split_whitespace().map(|word| word.trim_end_matches(';')).collect();
        words.windows(2).any(|pair| pair[0].eq_ignore_ascii_case("from") && pair[1].eq_ignore_ascii_case("stdin"))
    };
    let data_start = lexer.offset();
    let data = if reads_data { skip_copy_data(lexer, at) } else { Ok(()) };
    let copy_data = reads_data.then(|| data_start..lexer.offset());
    RawStatement { at, offset, text, copy_data, body: data.map(|()| Body::Psql(name)) }
}

fn statement<'a>(lexer: &mut Lexer<'a>) -> RawStatement<'a> {
    let (at, offset, source) = (lexer.location(), lexer.offset(), lexer.rest());
    let mut tokens = Vec::with_capacity(64);
    let mut nesting = Nesting::default();
    let (mut fault, mut length, mut end) = (None, 0, at);
    loop {
        // A backslash command such as `\gexec` ends a statement too.
        let token = match lexer.skip_blanks() {
            Ok(()) if lexer.rest().starts_with("\\g") => break,
            Ok(()) => lexer.token(),
            Err(refusal) => Err(refusal),
        };
        match token {
            Ok(token) if token.token == Token::EOF => break,
            Ok(token) if token.token == Token::SemiColon && !nesting.holds_semicolon() => break,
            Ok(token) if tokens.len() < MAX_STATEMENT_TOKENS => {
                nesting.note(&token.token, &tokens);
                tokens.push(token);
            }
            Ok(_) => drop(fault.get_or_insert_with(|| too_long(at))),
            Err(refusal) => drop(fault.get_or_insert(refusal)),
        }
        (length, end) = (source.len() - lexer.rest().len(), lexer.location());
    }
    if nesting.holds_semicolon() {
        // Skipping this statement would silently skip the rest of the file with it.
        fault.get_or_insert(Refusal::syntax(at, "syntax error: the body of this statement is never closed"));
    }
    let mut copy_data = None;
    if is_copy_from_stdin(&tokens) {
        let rest_of_line = lexer.take_line().trim_start();
        if !rest_of_line.is_empty() && !rest_of_line.starts_with("--") {
            fault.get_or_insert(Refusal::syntax(end, "syntax error: COPY ... FROM stdin must end its line"));
        }
        let data_start = lexer.offset();
        fault = fault.or(skip_copy_data(lexer, at).err());
        copy_data = Some(data_start..lexer.offset());
    }
    tokens.push(TokenWithSpan::at(Token::EOF, end, end));
    RawStatement { at, offset, text: &source[..length], copy_data, body: fault.map_or(Ok(Body::Sql(tokens)), Err) }
}

fn too_long(at: Location) -> Refusal {
    Refusal::too_large(at, format!("the statement has more than {MAX_STATEMENT_TOKENS} tokens: split it"))
}

pub(crate) fn keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// Tracks the two places where a semicolon does not end a statement: a `BEGIN ATOMIC` body, and a rule's list of
/// actions. Elsewhere it does even inside parentheses, so that a missing `)` costs one statement.
#[derive(Default)]
struct Nesting {
    blocks: usize,
    rule_parentheses: usize,
}

impl Nesting {
    fn note(&mut self, token: &Token, before: &[TokenWithSpan]) {
        let word = |index: usize| before.get(index).map_or(Keyword::NoKeyword, |token| keyword(&token.token));
        let is_rule =
            || word(0) == Keyword::CREATE && word(if word(1) == Keyword::OR { 3 } else { 1 }) == Keyword::RULE;
        match token {
            Token::LParen if is_rule() => self.rule_parentheses += 1,
            Token::RParen => self.rule_parentheses = self.rule_parentheses.saturating_sub(1),
            Token::Word(found) => match found.keyword {
                Keyword::CASE if self.blocks > 0 => self.blocks += 1,
                Keyword::END if self.blocks > 0 => self.blocks -= 1,
                _ if word(0) == Keyword::CREATE
                    && !matches!(word(1), Keyword::TABLE | Keyword::UNLOGGED)
                    && word(before.len() - 1) == Keyword::BEGIN
                    && found.value.eq_ignore_ascii_case("atomic") =>
                {
                    self.blocks += 1;
                }
                _ => {}
            },
            _ => {}
        }
    }

    fn holds_semicolon(&self) -> bool {
        self.blocks + self.rule_parentheses > 0
    }
}

fn is_copy_from_stdin(tokens: &[TokenWithSpan]) -> bool {
    tokens.first().is_some_and(|first| keyword(&first.token) == Keyword::COPY)
        && tokens
            .windows(2)
            .any(|pair| [&pair[0].token, &pair[1].token].map(keyword) == [Keyword::FROM, Keyword::STDIN])
}

fn skip_copy_data(lexer: &mut Lexer, start: Location) -> Result<()> {
    while !lexer.rest().is_empty() {
        if lexer.take_line() == "\\." {
            return Ok(());
        }
    }
    Err(Refusal::syntax(start, "syntax error: the data of this COPY has no end: add a line that holds only \\."))
}

/// Refuses a statement whose syntax tree could be too tall for the stack.
pub(crate) fn check_height(tokens: &[TokenWithSpan]) -> Result<()> {
    /// One level of brackets: its current list item's length, that item's tallest child, and its tallest item so far.
    #[derive(Default)]
    struct Level {
        length: usize,
        child: usize,
        tallest: usize,
    }
    if tokens.len() <= MAX_NESTING_LEVELS {
        return Ok(());
    }
    let (mut level, mut outer) = (Level::default(), Vec::new());
    for token in tokens {
        match token.token {
            Token::LParen | Token::LBracket => outer.push(std::mem::take(&mut level)),
            Token::RParen | Token::RBracket => {
                let inner = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                level.child = level.child.max(inner.tallest);
                level.length += 1;
            }
            Token::Comma => (level.length, level.child) = (0, 0),
            _ => level.length += 1,
        }
        level.tallest = level.tallest.max(level.length + level.child);
        if outer.len() > MAX_NESTING_LEVELS {
            return Err(Refusal::too_deep(token.span.start));
        }
        if level.tallest > MAX_CHAIN_TOKENS {
            let message = format!("an expression is a chain of more than {MAX_CHAIN_TOKENS} tokens: simplify it");
            return Err(Refusal::too_large(token.span.start, message));
        }
    }
    Ok(())
}
