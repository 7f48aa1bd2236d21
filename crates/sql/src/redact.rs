//! A statement's text as history may keep it: as it was sent, but without an INSERT's values and without passwords.
//!
//! It goes by tokens and not by grammar, so it also covers the statements that are skipped.

use sqlparser::tokenizer::Token;

use crate::lexer::Lexer;
use crate::parse::is_word;
use crate::passwords::{MASK, mask_passwords};

pub(crate) const LEFT_OUT: &str = "...";

pub(crate) fn redact(statement: &str, backslash_escapes: bool) -> String {
    let lowercase = statement.to_ascii_lowercase();
    if !["insert", "execute", "password", "://", "\\"].iter().any(|sign| lowercase.contains(sign)) {
        return statement.to_owned();
    }
    let mut lexer = Lexer::new(statement);
    lexer.backslash_escapes = backslash_escapes;
    Redactor { lexer, is_block: false }.run()
}

/// A psql variable may hold a value for a later INSERT, or a password, so its value is left out.
pub(crate) fn redact_psql(name: &str, command: &str) -> String {
    match command.split_whitespace().collect::<Vec<_>>()[..] {
        [start, variable, _, ..] if matches!(name, "set" | "setenv") => format!("{start} {variable} {LEFT_OUT}"),
        _ => mask_passwords(command),
    }
}

struct Redactor<'a> {
    lexer: Lexer<'a>,
    /// The text is the body of a `DO`. Blocks inside that body are not opened, which bounds the recursion.
    is_block: bool,
}

/// A token, with its text and the blanks and comments before it. The token is `None` if it cannot be read.
struct Lexeme<'a> {
    blanks: &'a str,
    text: &'a str,
    token: Option<Token>,
}

/// Where the text stands in `PASSWORD 'text'`, or in `password = crypt('text', ...)`.
#[derive(Clone, Copy, PartialEq)]
enum Password {
    Elsewhere,
    AfterName,
    InValue { parentheses: usize },
}

impl Password {
    fn after(self, token: &Token) -> Self {
        let ends_value = matches!(token, Token::Comma | Token::RParen | Token::SemiColon)
            || ["AND", "OR", "FROM", "WHERE"].iter().any(|word| is_word(token, word));
        match (self, token) {
            (Self::InValue { parentheses: 0 }, _) if ends_value => Self::Elsewhere,
            (Self::InValue { parentheses }, Token::LParen) => Self::InValue { parentheses: parentheses + 1 },
            (Self::InValue { parentheses }, Token::RParen) => Self::InValue { parentheses: parentheses - 1 },
            (Self::InValue { .. }, _) => self,
            (Self::AfterName, Token::Eq) => Self::InValue { parentheses: 0 },
            (_, Token::Word(word)) if word.value.to_ascii_lowercase().ends_with("password") => Self::AfterName,
            _ => Self::Elsewhere,
        }
    }
}

impl<'a> Redactor<'a> {
    fn next(&mut self) -> Lexeme<'a> {
        let start = self.lexer.rest();
        // A comment that is never closed takes the rest of the text, and the next token is the end.
        let _ = self.lexer.skip_blanks();
        let (blanks, rest) = start.split_at(start.len() - self.lexer.rest().len());
        let token = self.lexer.token().ok().map(|token| token.token);
        Lexeme { blanks, text: &rest[..rest.len() - self.lexer.rest().len()], token }
    }

    fn run(mut self) -> String {
        let mut kept = String::new();
        let (mut previous, mut in_insert, mut in_do) = (Token::EOF, false, false);
        let mut password = Password::Elsewhere;
        loop {
            let Lexeme { blanks, text, token } = self.next();
            kept += &mask_passwords(blanks);
            let Some(token) = token else {
                kept += LEFT_OUT;
                continue;
            };
            match &token {
                Token::EOF => return kept,
                Token::LParen if in_insert && is_word(&previous, "VALUES") => {
                    kept += LEFT_OUT;
                    self.skip_rows();
                }
                Token::SingleQuotedString(_)
                | Token::SingleQuotedByteStringLiteral(_)
                | Token::HexStringLiteral(_)
                | Token::Number(..)
                    if in_insert =>
                {
                    kept += LEFT_OUT;
                }
                Token::SingleQuotedString(value) if password != Password::Elsewhere && !value.is_empty() => {
                    kept.extend(["'", MASK, "'"])
                }
                Token::SingleQuotedString(body) if in_do && !self.is_block => {
                    kept += &respell(text, body, &Redactor { lexer: Lexer::new(body), is_block: true }.run());
                }
                Token::SingleQuotedString(value) => kept += &respell(text, value, &mask_passwords(value)),
                Token::Word(word) if word.quote_style.is_some() => kept += &mask_passwords(text),
                _ => kept += text,
            }
            // The second form is MERGE's. `GRANT INSERT` and `AFTER INSERT` insert nothing.
            in_insert |= is_word(&previous, "INSERT") && is_word(&token, "INTO")
                || is_word(&previous, "THEN") && is_word(&token, "INSERT");
            // The arguments of a prepared statement may be an INSERT's values, and so may a block's dynamic SQL.
            in_insert |= is_word(&token, "EXECUTE") && (previous == Token::EOF || self.is_block);
            in_insert &= token != Token::SemiColon;
            in_do |= previous == Token::EOF && is_word(&token, "DO");
            password = password.after(&token);
            previous = token;
        }
    }

    /// Moves past `row), (row), ...`.
    fn skip_rows(&mut self) {
        let mut depth = 1_usize;
        loop {
            match self.next().token {
                Some(Token::EOF) => return,
                Some(Token::LParen) => depth += 1,
                Some(Token::RParen) => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                let end_of_row = self.lexer.clone();
                if self.next().token != Some(Token::Comma) || self.next().token != Some(Token::LParen) {
                    self.lexer = end_of_row;
                    return;
                }
                depth = 1;
            }
        }
    }
}

/// The string literal `text`, whose value is `old`, with the value `new`. It keeps its quoting if it has no escapes.
fn respell(text: &str, old: &str, new: &str) -> String {
    match text.contains(old) {
        _ if old == new => text.to_owned(),
        true => text.replacen(old, new, 1),
        false => format!("'{}'", new.replace('\'', "''")),
    }
}
