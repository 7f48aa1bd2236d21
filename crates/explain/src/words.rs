//! Parts of sentences and commands.

use std::fmt::Display;

/// "1 row", "2 rows".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The start of some SQL on one line, for a list. Comment lines would fill that line, so they are left out.
pub fn sql_line(sql: &str, max_chars: usize) -> String {
    let lines = sql.lines().filter(|line| !line.trim_start().starts_with("--"));
    let mut characters = lines.flat_map(str::split_whitespace).flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let line: String = characters.by_ref().take(max_chars).collect();
    if characters.next().is_some() { line + "..." } else { line }
}

/// Quotes a word so that a suggested command can be pasted into a shell.
pub fn shell_word(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-./:,".contains(c)) {
        return word.to_owned();
    }
    if !word.contains(char::is_control) {
        return format!("'{}'", word.replace('\'', r"'\''"));
    }
    // A terminal would act on a control character before the shell saw it.
    let escape = |c: char| match c.is_control() || "'\\".contains(c) {
        true => c.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect(),
        false => c.to_string(),
    };
    format!("$'{}'", word.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sql_in_a_list_starts_at_its_first_statement() {
        let sql = "-- Adds é.\n\nALTER TABLE t\r\n    ADD é int;\n";
        assert_eq!(sql_line(sql, 24), "ALTER TABLE t ADD é int;");
        assert_eq!(sql_line(sql, 19), "ALTER TABLE t ADD é...");
    }

    #[test]
    fn suggested_words_survive_a_shell() {
        assert_eq!(shell_word("table/default.public.t"), "table/default.public.t");
        assert_eq!(shell_word("\"it's\""), r#"'"it'\''s"'"#);
        assert_eq!(shell_word("it's\r\u{1b}[0m\\"), r"$'it\047s\015\033[0m\134'");
    }
}
